"""The `global_mode` context manager, and the torch function mode behind it."""

import inspect
import os
import sys
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any, TypeVar

import torch

from globalmode import _torch
from globalmode.comm import startup, world
from globalmode.dispatch import GlobalTensor, patches
from globalmode.dispatch.redistribute import keep_backward_on_this_thread
from globalmode.dispatch.reused_weights import scattered_early
from globalmode.dispatch.torch_function import call
from globalmode.errors import GlobalModeError, LayoutError
from globalmode.function_traits import BACKWARD
from globalmode.layouts import Placement, naming, sbp_tuple
from globalmode.mode import auto, decorating, moves, out_of_memory, sources
from globalmode.mode.block import DISABLED, Block, Entry, OpenBlocks, thread
from globalmode.mode.encoders import keep_encoder_padding
from globalmode.mode.torchscript import count_torchscript
from globalmode.sbp import Sbp, split
from globalmode.sbp import auto as auto_sbp
from globalmode.tensor.sharding import all_ranks
from globalmode.tensor.validation import checked

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Block, Any, Any, dict[str, Any]], Any]


class global_mode:
    """Inside this block, code written for one device runs on the ranks of `placement`.

    With an explicit `sbp`, source ops (`randn`, `arange`, `tensor`, ...) and `.to(device)` give global
    tensors of that layout. With `sbp.auto`, the default, tensors stay whole until they reach heavy work,
    which splits their batch. Without a placement, all ranks take part and no tensor changes its device.
    `global_mode(False)` is local again, and OneFlow's `global_mode(True, placement=..., sbp=...)` works.

    Calls of modules that recur are recorded and replayed as programs, unless `data_parallel=False`.
    A batch that is too small for the ranks is cut by tokens, rows or frames, where that pays.
    `within_samples=True` does so always, and `False` never.

    It is also a decorator, of functions, generators and their `async` kinds. Blocks nest. Each belongs to
    the thread, asyncio task or generator that opens it.
    """

    def __init__(
        self,
        *args: Any,
        enabled: bool = True,
        placement: Placement | None = None,
        sbp: object = None,
        data_parallel: bool = True,
        within_samples: bool | None = None,
    ) -> None:
        if args and isinstance(args[0], bool):
            enabled, args = args[0], args[1:]
        given = [placement, sbp][: len(args)]
        if len(args) > 2 or any(value is not None for value in given):
            raise TypeError(
                f"global_mode() takes at most one placement and one sbp, but got {args} with "
                f"placement={placement} and sbp={sbp}. Write global_mode(placement, sbp)."
            )
        placement, sbp = args[0] if args else placement, args[1] if len(args) > 1 else sbp
        if callable(placement) and not isinstance(placement, Sbp) and placement is not split:
            raise TypeError(
                f"global_mode() got {getattr(placement, '__name__', type(placement).__name__)!r} in place "
                "of a placement. As a decorator it needs its parentheses: write @global_mode()."
            )
        self._make_block = partial(_block, enabled, placement, sbp, data_parallel, within_samples)
        with naming("global_mode"):
            self._block, self._world_size = self._make_block(), world.world_size()
        self._open: dict[Entry, int] = {}  # with the id of the frame that opened each

    def __enter__(self) -> Block:
        if self._world_size != world.world_size():  # A decorator may be older than `gm.start()`.
            self._block, self._world_size = self._make_block(), world.world_size()
        block = DISABLED if world.in_worker() else self._block
        if block.is_enabled:
            _prepare()
        mode, caller = thread.mode, sys._getframe(1)
        if mode is None:
            mode = thread.mode = Mode().__enter__()  # type: ignore[no-untyped-call]
        self._open[mode.open(block, caller)] = id(caller)
        return block

    def __exit__(self, *exception: object) -> None:
        # One object may be open in several threads, tasks and generators at once.
        opened, caller = list(self._open.items())[::-1], sys._getframe(1)
        if not opened:
            raise RuntimeError("global_mode.__exit__() was called on a block that is not open.")
        entry = opened[0][0]
        if len(opened) > 1:
            entry, _ = max(opened, key=lambda pair: (pair[0].is_around(caller), pair[1] == id(caller)))
        del self._open[entry]
        entry.mode.close(entry)

    def __call__(self, function: F) -> F:
        if not callable(function) or inspect.isclass(function):
            raise TypeError(
                f"global_mode() decorates a function, not {function!r}. "
                "Decorate a class's methods one by one, and put other code under `with global_mode():`."
            )
        return decorating.decorate(self, function)  # type: ignore[no-any-return]


def _prepare() -> None:
    startup.start()
    patches.apply()
    keep_encoder_padding()
    count_torchscript()


def default_block() -> Block:
    """That of `global_mode()`, ready to be opened."""
    _prepare()
    return _block(True, None, None, True, None)


def _block(
    is_enabled: bool, placement: Placement | None, sbp: object, data_parallel: bool, within_samples: object
) -> Block:
    if not is_enabled:
        return DISABLED
    has_gpu = placement is None and world.has_gpu()
    where = all_ranks("cuda" if has_gpu else "cpu") if placement is None else checked(placement)
    entries = (
        (auto_sbp,) * where.ndim
        if sbp is None or (isinstance(sbp, Sbp) and sbp == auto_sbp)
        else sbp_tuple(sbp, where)
    )
    if auto_sbp in entries and set(entries) != {auto_sbp}:
        raise LayoutError(
            f"sbp {entries} mixes auto with other entries. Use sbp.auto alone, or name every axis."
        )
    is_auto = auto_sbp in entries
    if within_samples and not is_auto:
        raise LayoutError(
            f"within_samples=True is for sbp.auto, which chooses layouts, and not for sbp {entries}. "
            "Leave one of the two out."
        )
    return Block(
        True,
        where,
        entries,
        placement is not None,
        is_auto,
        data_parallel,
        is_auto and _is_within(within_samples),
    )


def _is_within(given: object) -> bool | None:
    if given is not None and not isinstance(given, bool):
        raise TypeError(f"global_mode() takes within_samples=True, False or None, not {given!r}.")
    text = os.environ.get("GLOBALMODE_WITHIN_SAMPLES", "")
    if given is None and text not in ("", "0", "1"):
        raise GlobalModeError(f"GLOBALMODE_WITHIN_SAMPLES is {text!r}. Set it to 1 or 0, or unset it.")
    return {"1": True, "0": False}.get(text) if given is None else given


class Mode(OpenBlocks):
    """One per thread, however deep the blocks nest. Autograd's threads get it from the thread they serve."""

    def __init__(self) -> None:
        super().__init__()
        self.fixed: tuple[Block, dict[Any, Handler]] | None = None
        """The block and its handlers, unless they vary and have to be looked up for each call."""
        self.handled: Container[Any] = ()
        self.is_enabled = False
        """Whether the block is, or may be."""

    def update(self) -> None:
        super().update()
        self.fixed = None if self.varies else self._look_up()
        self.handled = _HANDLED if self.fixed is None else self.fixed[1]
        self.is_enabled = self.fixed is None or self.fixed[0].is_enabled

    def _look_up(self) -> tuple[Block, dict[Any, Handler]]:
        block = self.innermost()
        if block is None:
            return DISABLED, {}
        return block, _EXPLICIT if block.is_explicit else _AUTO if block.is_enabled else _LOCAL

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in self.handled:
                block, handlers = self.fixed or self._look_up()
                # Without gradients this is no recomputation but a backward formula, perhaps on pieces.
                if self.in_backward is not None and not torch.is_grad_enabled():
                    handlers = _LOCAL
                handler = handlers.get(func)
                if handler is not None:
                    return handler(block, func, args, kwargs or {})
            if GlobalTensor in types and self.is_enabled:
                return call(func, args, kwargs)
            return func(*args, **kwargs) if kwargs else func(*args)
        except torch.OutOfMemoryError as error:
            out_of_memory.advise(error)
            raise


def _backward(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Checkpointed code must be recomputed under the block, or it would save other tensors than it did."""
    keep_backward_on_this_thread()
    mode = thread.mode
    if mode is None:
        return func(*args, **kwargs)
    outer, mode.in_backward = mode.in_backward, block
    try:
        with scattered_early(func, args, kwargs), _torch.backward_under(mode), _torch.no_subclass_function():
            return func(*args, **kwargs)
    finally:
        mode.in_backward = outer


_LOCAL: dict[Any, Handler] = {**sources.LOCAL, **moves.HANDLERS}
_ENABLED: dict[Any, Handler] = {**moves.HANDLERS, **dict.fromkeys(BACKWARD, _backward)}
_EXPLICIT: dict[Any, Handler] = {**_ENABLED, **sources.EXPLICIT, **auto.COUNTED}
_AUTO: dict[Any, Handler] = {**_ENABLED, **sources.AUTO, **auto.HANDLERS}
_HANDLED = {*_LOCAL, *_EXPLICIT, *_AUTO}


def wrap_handlers(functions: Iterable[Any], wrapper: Callable[..., Any]) -> None:
    """Have blocks give these calls to `wrapper(make, func, args, kwargs)`. `make` takes the last two."""

    def wrapped(inner: Handler) -> Handler:
        return lambda block, func, args, kwargs: wrapper(partial(inner, block, func), func, args, kwargs)

    for func in functions:
        _HANDLED.add(func)
        for handlers in _EXPLICIT, _AUTO:
            handlers[func] = wrapped(handlers.get(func, _unhandled))


def _unhandled(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if GlobalTensor in map(type, args):  # Any other global tensor is found by its own hook.
        return call(func, args, kwargs)
    return func(*args, **kwargs)

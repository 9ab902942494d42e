"""The `global_mode` context manager, and the torch function mode behind it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from globalmode import _torch
from globalmode.comm import world
from globalmode.dispatch import GlobalTensor
from globalmode.dispatch.calls import call
from globalmode.dispatch.functions import BACKWARD
from globalmode.errors import LayoutError
from globalmode.layouts import Placement, sbp_tuple
from globalmode.mode import auto, devices, sources
from globalmode.mode.block import DISABLED, Block, thread
from globalmode.mode.encoders import keep_encoder_padding
from globalmode.mode.parallel import adopt_stock_classes
from globalmode.sbp import auto as auto_sbp
from globalmode.tensor.base import guard_data_assignment
from globalmode.tensor.crossings import checked, keep_backward_on_this_thread
from globalmode.tensor.sharding import all_ranks

F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Block, Any, Any, dict[str, Any]], Any]


class global_mode:
    """Inside this block, code written for one device runs on the ranks of `placement`.

    With an explicit `sbp`, source ops (`randn`, `arange`, `tensor`, ...) and `.to(device)` give global
    tensors of that layout. With `sbp.auto`, the default, tensors stay whole until they reach heavy work,
    which splits their batch. Without a placement, all ranks take part and no tensor changes its device.
    `global_mode(False)` is local again, and OneFlow's `global_mode(True, placement=..., sbp=...)` works.

    Under `sbp.auto`, stock diffusers models run as after `gm.data_parallel`, unless `data_parallel=False`.

    It is also a decorator. Blocks nest, and each thread has its own.
    """

    def __init__(
        self,
        *args: Any,
        enabled: bool = True,
        placement: Placement | None = None,
        sbp: object = None,
        data_parallel: bool = True,
    ) -> None:
        if args and isinstance(args[0], bool):
            enabled, args = args[0], args[1:]
        given = [placement, sbp][: len(args)]
        if len(args) > 2 or any(value is not None for value in given):
            raise TypeError(
                "global_mode() takes at most one placement and one sbp: global_mode(placement, sbp)."
            )
        placement, sbp = args[0] if args else placement, args[1] if len(args) > 1 else sbp
        if callable(placement):
            raise TypeError("as a decorator, global_mode needs its parentheses: write @global_mode().")
        self._block = _block(placement, sbp, data_parallel) if enabled else DISABLED

    def __enter__(self) -> Block:
        block = DISABLED if world.in_worker() else self._block
        if block.is_enabled:
            world.start()
            guard_data_assignment()
            keep_encoder_padding()
        if block.adopts_stock:
            adopt_stock_classes()
        if thread.mode is None:
            thread.mode = Mode().__enter__()  # type: ignore[no-untyped-call]
        thread.mode.blocks.append(block)
        thread.mode.enter(block)
        return block

    def __exit__(self, *exception: object) -> None:
        mode = thread.mode
        mode.blocks.pop()
        if mode.blocks:
            mode.enter(mode.blocks[-1])
        else:
            thread.mode = None
            _torch.remove_mode(mode)

    def __call__(self, function: F) -> F:
        return _torch.decorate(lambda: self, function)  # type: ignore[no-any-return]


def _block(placement: Placement | None, sbp: object, data_parallel: bool) -> Block:
    has_gpu = placement is None and world.device_type("cuda") == "cuda" and torch.cuda.is_available()
    where = all_ranks("cuda" if has_gpu else "cpu") if placement is None else checked(placement)
    entries = (auto_sbp,) * where.ndim if sbp is None or sbp == auto_sbp else sbp_tuple(sbp, where)
    if auto_sbp in entries and set(entries) != {auto_sbp}:
        raise LayoutError(
            f"sbp {entries} mixes auto with other entries. Use sbp.auto alone, or name every axis."
        )
    is_auto = auto_sbp in entries
    return Block(True, where, entries, placement is not None, is_auto, is_auto and data_parallel)


class Mode(torch.overrides.TorchFunctionMode):
    """One per thread, however deep the blocks nest. Autograd's threads get it from the thread they serve."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self.is_in_backward = False
        self.enter(DISABLED)

    def enter(self, block: Block) -> None:
        self.block = block
        self.handlers = _EXPLICIT if block.is_explicit else _AUTO if block.is_enabled else _LOCAL

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self.handlers.get(func)
        if handler is not None:
            # Without gradients this is no recomputation but a backward formula, perhaps on a rank's own rows.
            if self.is_in_backward and not torch.is_grad_enabled():
                handler = _LOCAL.get(func)
            if handler is not None:
                return handler(self.block, func, args, kwargs or {})
        if GlobalTensor in types and self.block.is_enabled:
            return call(func, args, kwargs)
        return func(*args, **kwargs) if kwargs else func(*args)


def _backward(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Checkpointed code must be recomputed under the block, or it would save other tensors than it did."""
    keep_backward_on_this_thread()
    mode = thread.mode
    if mode is None:
        return func(*args, **kwargs)
    was_in_backward, mode.is_in_backward = mode.is_in_backward, True
    try:
        with _torch.backward_under(mode), _torch.no_subclass_function():
            return func(*args, **kwargs)
    finally:
        mode.is_in_backward = was_in_backward


_LOCAL: dict[Any, Handler] = {**sources.LOCAL, **devices.HANDLERS}
_ENABLED: dict[Any, Handler] = {**devices.HANDLERS, **dict.fromkeys(BACKWARD, _backward)}
_EXPLICIT: dict[Any, Handler] = {**_ENABLED, **sources.EXPLICIT, **auto.COUNTED}
_AUTO: dict[Any, Handler] = {**_ENABLED, **sources.AUTO, **auto.HANDLERS}

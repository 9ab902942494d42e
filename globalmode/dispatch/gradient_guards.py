"""Keeping user code from seeing a `.grad` whose sum over the ranks is not complete.

Each way to such a gradient finishes the sums first: the `.grad` attribute, a gradient tensor that the user
kept from an earlier pass, and autograd adding another gradient to it. The engine itself guards global
gradients. Only a view, taken earlier, of a plain gradient is not guarded.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from globalmode import _torch
from globalmode.comm import world
from globalmode.engine import commands


class Guards:
    """Calls back before Python uses the gradient of one of some leaves."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.leaves: dict[int, Tensor] = {}
        self.undo = ExitStack()

    def add(self, leaf: Tensor, held: Tensor | None) -> None:
        """`held` is the gradient that the leaf has now, if any."""
        if not self.leaves:
            self.undo.enter_context(_torch.before_using_grad(self.before_use))
        self.leaves[id(leaf)] = leaf
        if type(held) is Tensor:
            held.__class__, _awaited[id(held)] = _Awaited, self
            self.undo.callback(_release, held)

    def before_use(self, leaf: Tensor) -> None:
        if id(leaf) in self.leaves:
            self.callback()

    def clear(self) -> None:
        self.undo.close()
        self.leaves.clear()


class _Awaited(Tensor):
    """The class of a plain gradient while it is guarded."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for guards in set(_awaited.values()):
            guards.callback()
        return func(*args, **(kwargs or {}))


_awaited: dict[int, Guards] = {}


def _release(held: Tensor) -> None:
    held.__class__ = Tensor
    del _awaited[id(held)]


def guard(leaf: Tensor, *, held: Tensor | None, is_in_bucket: bool) -> None:
    """A sum has been started for `leaf`. `held` is the gradient that it had before, if any."""
    _guards.add(leaf, held)
    if (this_pass := _torch.backward_pass_id()) not in _passes:
        _passes.add(this_pass)
        _torch.after_backward(finish)
    if is_in_bucket:
        # The collective writes straight into `.grad`, so finish it before autograd adds to that. A plain
        # gradient from a nested backward pass would be added without reaching `__torch_dispatch__`.
        _guards.undo.callback(leaf.register_hook(lambda _: finish()).remove)


def finish_for(leaf: Tensor) -> None:
    _guards.before_use(leaf)


def finish() -> None:
    if not _guards.leaves:
        return
    world.link()  # raises in a second thread
    _guards.clear()
    _passes.clear()
    commands.finish_gradients()


_guards = Guards(finish)
_passes: set[int] = set()  # the backward passes that will call `finish` when they end

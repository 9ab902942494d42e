"""Keeping user code from seeing a `.grad` whose sum over the ranks is still under way.

Each way to such a gradient finishes all sums first: the `.grad` attribute, a gradient tensor that the user
kept from an earlier pass, and autograd adding another gradient to it. The engine itself guards global
gradients. Only a view, taken earlier, of a plain gradient is not guarded.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from globalmode import _torch
from globalmode.comm import world
from globalmode.engine import commands

_leaves: dict[int, Tensor] = {}  # those with a sum under way
_passes: set[int] = set()  # the backward passes that will call `finish` when they end
_guards = ExitStack()


class _Awaited(Tensor):
    """The class of a plain gradient while a sum is on its way into it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        finish()
        return func(*args, **(kwargs or {}))


def guard(leaf: Tensor, *, held: Tensor | None, is_in_bucket: bool) -> None:
    """A sum has been started for `leaf`. `held` is the gradient that it had before, if any."""
    if not _leaves:
        _guards.enter_context(_torch.before_reading_grad(finish_for))
    _leaves[id(leaf)] = leaf
    if (this_pass := _torch.backward_pass_id()) not in _passes:
        _passes.add(this_pass)
        _torch.after_backward(finish)
    if is_in_bucket:
        # The collective writes straight into `.grad`, so finish it before autograd adds to that. A plain
        # gradient from a nested backward pass would be added without reaching `__torch_dispatch__`.
        _guards.callback(leaf.register_hook(lambda _: finish()).remove)
    if type(held) is Tensor:
        held.__class__ = _Awaited
        _guards.callback(setattr, held, "__class__", Tensor)


def finish_for(leaf: Tensor) -> None:
    if id(leaf) in _leaves:
        finish()


def finish() -> None:
    if not _leaves:
        return
    world.link()  # raises in a second thread
    _guards.close()
    _leaves.clear()
    _passes.clear()
    commands.finish_gradients()

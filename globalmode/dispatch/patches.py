"""Patches for the places where torch takes a tensor's memory and asks no hook.

A global tensor has no memory that torch knows of. Importing globalmode changes nothing: the patches are
applied when the first global tensor is made, or the first block is entered.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from globalmode import _torch
from globalmode._torch import raw
from globalmode._torch.distributions import zero_von_mises_scratch
from globalmode.dispatch import placed_weights
from globalmode.engine import commands
from globalmode.engine.commands import Access
from globalmode.tensor.global_tensor import GlobalTensor

on_dlpack: list[Callable[[torch.Tensor], None]] = []
"""Told of each plain tensor that `to_dlpack` hands out."""

_is_applied = False
_of_higher_layers: list[Callable[[], None]] = []


def apply() -> None:
    global _is_applied
    if _is_applied:
        return
    _is_applied = True
    torch.Tensor.data = property(_torch.data_property.__get__, _set_data)  # type: ignore[assignment]
    zero_von_mises_scratch()
    # A module that has imported `to_dlpack` by name holds torch's function itself.
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("to_dlpack") is raw.TO_DLPACK:
            vars(module)["to_dlpack"] = to_dlpack
    for owner, name in raw.SCRIPT_SAVERS:
        setattr(owner, name, _with_whole_values(getattr(owner, name)))
    for patch in _of_higher_layers:
        patch()


def register(patch: Callable[[], None]) -> None:
    """Have a higher layer's patch applied with these."""
    if _is_applied:
        patch()
    else:
        _of_higher_layers.append(patch)


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`tensor.data = value`. torch would leave a plain tensor pointing at a global one's null memory."""
    if isinstance(tensor, GlobalTensor):
        commands.run_op(torch.ops.aten.set_data.default, (tensor, value), {})
        if isinstance(tensor, torch.nn.Parameter):  # as in `module.half()`
            placed_weights.mark(tensor)
    elif isinstance(value, GlobalTensor):
        with _torch.no_torch_function():
            _torch.data_property.__set__(tensor, commands.read(value, Access.MEMORY))
    else:
        _torch.data_property.__set__(tensor, value)


@wraps(raw.TO_DLPACK)
def to_dlpack(data: Any, *args: Any, **kwargs: Any) -> Any:
    with _torch.no_torch_function():
        plain = commands.read(data, Access.MEMORY) if isinstance(data, GlobalTensor) else data
        capsule = raw.TO_DLPACK(plain, *args, **kwargs)
    for listener in on_dlpack:
        listener(plain)
    return capsule


def _with_whole_values(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_whole(script: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack, _torch.no_torch_function():
            for tensor in raw.script_tensors(script):
                if isinstance(tensor, GlobalTensor):
                    stack.enter_context(raw.backed_by(tensor, commands.read(tensor, Access.SAVED)))
            return save(script, *args, **kwargs)

    return save_whole

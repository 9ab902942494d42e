"""A plain tensor counts as broadcast, so ranks compare it once, when it first meets a global one."""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import Args, Kwargs, operands
from globalmode.comm import agreement, world
from globalmode.function_traits import Traits
from globalmode.tensor.plain_marks import FAMILIES, MARK, Family, has_memory, view_key_of
from globalmode.tensor.spec import can_be_global


def compare_once(tensor: Tensor) -> None:
    """Have the ranks compare a plain tensor's values, unless they have. A CPU weight is checked at once."""
    link = world.started()
    if link is not None and link.thread != threading.get_ident():
        return
    with _torch.no_torch_function():
        if not has_memory(tensor):
            return
        notes, view_key = vars(tensor.untyped_storage()), view_key_of(tensor)
        done = notes.setdefault(MARK, set())
        if done is True or view_key in done:
            return
        is_weight = isinstance(tensor, torch.nn.Parameter)
        family = notes.get(FAMILIES, {}).get(view_key) or Family()
        if link is not None and not (is_weight and family.is_compared):
            agreement.note_tensor(tensor, "a parameter" if is_weight else "a plain tensor")
            if is_weight and tensor.is_cpu:
                agreement.check()
            family.is_compared |= is_weight
        if link is not None:
            done.add(view_key)
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            notes[MARK] = True


def compare_operands(tensors: Iterable[Tensor], traits: Traits, args: Args, kwargs: Kwargs) -> None:
    """Compare those of a call's plain tensors whose values it reads. The others may well be uninitialised."""
    unread = operands([kwargs.get("out")])
    if traits.writes_first or (traits.first_is_scaled and kwargs.get("beta") == 0):
        unread += operands(args[:1])
    if traits.second_is_pattern:
        unread += operands(args[1:])
    if kwargs.get("is_first_step"):  # fused SGD, which is about to fill its momentum buffers
        unread += operands(args[2:3])
    for tensor in tensors:
        if not any(tensor is other for other in unread):
            compare_once(tensor)


def compare_draw(whole: Tensor, name: str) -> None:
    """A few of the numbers are enough to show whether ranks share a seed."""
    if can_be_global(whole) and whole.numel():
        sample = whole[(0,) * (whole.ndim - 1)][:64] if whole.ndim else whole
        agreement.note_tensor(sample, f"the numbers drawn by {name} (seed every rank alike)")

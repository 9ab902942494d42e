"""Remembering, on a plain tensor's storage, that the ranks have compared its values."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.tensor.spec import can_be_global

# These are attributes of a storage, which views share, and which neither pickle nor deepcopy copies.
MARK = "_globalmode_compared"
"""True if all of the storage was compared, and otherwise the set of its views that were."""
FAMILIES = "_globalmode_families"
"""The `Family` of each view that `.to()` has copied or made."""


@dataclass(slots=True)
class Family:
    """A tensor and the copies that `.to()` made of it, or of each other."""

    is_compared: bool = False


def note_copy(source: Tensor, copy: Tensor) -> None:
    """Let one comparison serve a weight and all its copies on other devices or in other dtypes.

    Offloading and layerwise casting make such a copy of every weight at every step. This assumes what
    comparing once does: that all ranks write the same to a weight from then on. Only parameters rely on it,
    since an input buffer is refilled, and its next copy holds data that nobody has compared.
    """
    with _torch.no_torch_function():
        if copy is source or not has_memory(source) or not has_memory(copy):
            return
        notes, view_key = vars(source.untyped_storage()), view_key_of(source)
        done = notes.get(MARK, ())
        family = notes.setdefault(FAMILIES, {}).setdefault(view_key, Family())
        family.is_compared |= isinstance(source, torch.nn.Parameter) and (done is True or view_key in done)
        vars(copy.untyped_storage())[FAMILIES] = {view_key_of(copy): family}


def are_compared(tensors: Iterable[Tensor]) -> bool:
    """A quick look at many weights. It may say no of some that were compared, as a part of a storage."""
    return all([getattr(memory, MARK, None) is True for memory in map(Tensor.untyped_storage, tensors)])


def forget(tensors: Iterable[Tensor]) -> None:
    """Have these compared again, since ranks may have written different values to them."""
    with _torch.no_torch_function():
        for tensor in tensors:
            if has_memory(tensor):
                for name in MARK, FAMILIES:
                    vars(tensor.untyped_storage()).pop(name, None)


def has_memory(tensor: Tensor) -> bool:
    return can_be_global(tensor) and _torch.has_storage(tensor)


def view_key_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()

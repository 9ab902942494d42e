"""A plain tensor counts as broadcast, so ranks compare it once, when it first meets a global one."""

import threading

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.comm import agreement, world
from globalmode.tensor.form import KNOWN_WEIGHTS, can_be_global, describe

# Kept on the storage, which views share, and which neither pickle nor deepcopy takes attributes from.
MARK = "_globalmode_compared"


def compare_once(tensor: Tensor) -> None:
    """Have the ranks compare a plain tensor's values, unless they have. Weights are compared at once."""
    link = world.started()
    if link is not None and link.thread != threading.get_ident():
        return
    with _torch.no_torch_function():
        if not can_be_global(tensor) or not _torch.has_storage(tensor):
            return
        notes = vars(tensor.untyped_storage())
        is_weight = isinstance(tensor, torch.nn.Parameter)
        region = (tensor.storage_offset(), tensor.shape, tensor.stride())
        done = notes.setdefault(MARK, set())
        if link is not None and done is not True and region not in done:
            agreement.note_tensor(tensor, "a parameter" if is_weight else "a plain tensor")
            if is_weight and tensor.is_cpu:
                agreement.check()
            done.add(region)
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            notes[MARK] = True
        if is_weight:
            notes.setdefault(KNOWN_WEIGHTS, {})[id(tensor)] = weight_key(tensor)


def weight_key(weight: Tensor) -> str:
    """All that a decision may need to know of a weight."""
    return f"{describe(weight.dtype, weight.shape)} on {weight.device.type} by {weight.stride()}"

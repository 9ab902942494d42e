"""A plain tensor counts as broadcast, so ranks compare it once, when it first meets a global one."""

import threading

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.comm import agreement, world
from globalmode.tensor.form import can_be_global

# Kept on the storage, which views share, and which neither pickle nor deepcopy takes attributes from.
MARK = "_globalmode_compared"


def compare_once(tensor: Tensor) -> None:
    """Have the ranks compare a plain tensor's values, unless they have. Weights are compared at once."""
    link = world.started()
    if link is None or link.thread != threading.get_ident():
        return
    with _torch.no_torch_function():
        if not can_be_global(tensor) or not _torch.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        done = vars(storage).setdefault(MARK, set())
        region = (tensor.storage_offset(), tensor.shape, tensor.stride())
        if done is True or region in done:
            return
        covers_all = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
        if covers_all:
            setattr(storage, MARK, True)
        else:
            done.add(region)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        agreement.note_tensor(tensor, "a parameter" if is_weight else "a plain tensor")
        if is_weight and tensor.is_cpu:
            try:
                agreement.check()
            except Exception:
                delattr(storage, MARK)
                raise

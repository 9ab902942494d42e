"""Saying, when a device runs out of memory, that sharded weights would help, if they would."""

import gc
from contextlib import suppress

import torch
from torch import nn

from globalmode import _torch
from globalmode._torch import frames
from globalmode.comm import world
from globalmode.mode import sharding
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_stored
from globalmode.tensor.spec import can_be_global

_ENOUGH_TO_MATTER = 0.1  # of the device's memory
_IN_TRAINING = 4  # a weight, its gradient and Adam's two moments


def advise(error: BaseException) -> None:
    """Add a note to the error. Call this while it is being handled."""
    ranks = world.world_size()
    is_told = any("--shard-weights" in note for note in getattr(error, "__notes__", ()))
    if ranks > 1 and not (sharding.is_on or is_told or world.in_worker()) and _weights_matter(error):
        error.add_note(
            f"Each of the {ranks} ranks holds all of the weights. With `globalmode run --shard-weights`, or "
            f"gm.shard_weights(model) before the model moves to its device, each holds 1/{ranks} of them, of "
            "their gradients and of the optimizer's state."
        )


def _weights_matter(error: BaseException) -> bool:
    with _torch.no_torch_function():
        tensors = [each for each in gc.get_objects() if type(each) in (nn.Parameter, GlobalTensor)]
        weights = [each for each in tensors if isinstance(each, nn.Parameter) and can_be_global(each)]
        whole = [weight for weight in weights if not is_stored(weight)]
        if 2 * sum(weight.nbytes for weight in whole) <= sum(weight.nbytes for weight in weights):
            return False
        if _is_moving_module(error):
            return True
        whole = [weight for weight in whole if not weight.is_cpu]
        held = sum(weight.nbytes * (1 if weight.grad is None else _IN_TRAINING) for weight in whole)
        with suppress(IndexError, AttributeError):  # There are none, or the device does not tell its size.
            capacity: int = torch.get_device_module(whole[0].device).mem_get_info()[1]
            return held >= _ENOUGH_TO_MATTER * capacity
        return held > 0


def _is_moving_module(error: BaseException) -> bool:
    traceback = error.__traceback__
    while traceback is not None:
        if frames.is_under(frozenset(), traceback.tb_frame):
            return True
        traceback = traceback.tb_next
    return False

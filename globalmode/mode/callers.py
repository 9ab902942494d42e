"""Telling the user's tensors from those that torch and model loaders make for themselves."""

from globalmode import _torch
from globalmode._torch import frames

# All that these modules move is weights. Accelerate moves a layer's inputs from another module.
_OFFLOADERS = (
    "accelerate.big_modeling",
    "accelerate.hooks",
    "accelerate.utils.modeling",
    "accelerate.utils.offload",
    "diffusers.hooks.group_offloading",
)
_LOADERS = frozenset(["from_pretrained", "from_single_file", "load_file", "load_state_dict"])


def is_bookkeeping() -> bool:
    """Whether torch makes the call for itself and not for a layer, as for an optimizer's step count."""
    return frames.is_called_from(frames.TORCH) and not frames.is_called_from(frames.LAYERS)


def allocates_weights() -> bool:
    """Whether torch makes the call for a layer's weights, or for a file that it loads."""
    return frames.is_called_from(frames.WEIGHT_MAKERS + frames.FILE_LOADERS)


def stays_plain() -> bool:
    """Whether the call makes weights or torch's own bookkeeping, which a block's sbp is not meant for."""
    # torch.func wraps new tensors, and a piece cannot be such a wrapper.
    if frames.is_called_from(frames.TORCH) or _torch.is_in_transform():
        return True
    frame = frames.caller()
    is_offloader = frame is not None and frame.f_globals.get("__name__") in _OFFLOADERS
    return is_offloader or frames.is_under(_LOADERS, frame)

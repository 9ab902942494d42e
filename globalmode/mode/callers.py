"""Telling the user's tensors from those that torch and model loaders make for themselves."""

import os
import sys
from types import FrameType

import torch

from globalmode import _torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_PASS_THROUGH = (_OURS, os.path.join(_TORCH, "overrides.py"), os.path.join(_TORCH, "utils", "_device.py"))
_LOADERS = frozenset(["from_pretrained", "from_single_file", "load_file", "load_state_dict", "_apply"])


def _calling_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PASS_THROUGH):
        frame = frame.f_back
    return frame


def is_torch() -> bool:
    """Whether torch itself makes the call: for a layer's weights, an optimizer's state, a loaded file."""
    frame = _calling_frame()
    return frame is not None and frame.f_code.co_filename.startswith(_TORCH)


def is_layer() -> bool:
    frame = _calling_frame()
    return frame is not None and frame.f_code.co_filename.startswith(_LAYERS)


def stays_plain() -> bool:
    """Whether the call makes weights or torch's own bookkeeping, which a block's sbp is not meant for."""
    # torch.func wraps new tensors, and a piece cannot be such a wrapper.
    if is_torch() or _torch.is_in_transform():
        return True
    frame = _calling_frame()
    while frame is not None:
        code = frame.f_code
        if code.co_name in _LOADERS and (code.co_name != "_apply" or code.co_filename.startswith(_TORCH)):
            return True
        frame = frame.f_back
    return False

"""Which devices run the kernels. All others run the references."""

import warnings
from importlib.util import find_spec

import torch

from globalmode_kernels.runtime.cupy_driver import CupyDriver
from globalmode_kernels.runtime.program import Driver

DRIVERS: dict[torch.device, Driver | None] = {}


class KernelWarning(RuntimeWarning):
    """A kernel cannot be used, and its PyTorch reference runs in its place."""


def driver_for(device: torch.device) -> Driver | None:
    if device not in DRIVERS:
        DRIVERS[device] = _start(device)
    return DRIVERS[device]


def can_launch() -> bool:
    """Whether this machine has an NVIDIA GPU and CuPy."""
    return torch.version.cuda is not None and torch.cuda.is_available() and find_spec("cupy") is not None


def _start(device: torch.device) -> Driver | None:
    if device.type != "cuda" or not can_launch():
        return None
    try:
        return CupyDriver(device)
    except Exception as error:
        message = f"CuPy did not start, so PyTorch references run in place of the kernels: {error}"
        warnings.warn(message, KernelWarning, stacklevel=2)
        return None

"""Moving one rank's piece between host memory and its device."""

from functools import cache

import torch

from globalmode.comm import world


def moved(piece: torch.Tensor, device_type: str) -> torch.Tensor:
    """The piece on this rank's device of that type. An upload does not wait for the device, if it can."""
    device = world.local_device(device_type)
    if piece.device == device:
        return piece
    if not piece.numel():
        return torch.empty(piece.shape, dtype=piece.dtype, device=device)
    if piece.is_cpu and _can_pin(device.type):
        # Always a fresh buffer: the user may write to a pinned piece while the copy is under way.
        return torch.empty_like(piece, pin_memory=True).copy_(piece).to(device, non_blocking=True)
    return piece.to(device)


@cache
def _can_pin(device_type: str) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device_type:
        return False
    try:
        torch.empty(1, pin_memory=True)
    except RuntimeError:
        return False
    return True

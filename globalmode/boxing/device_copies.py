"""Moving one rank's piece between host memory and its device."""

import threading
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from globalmode.comm import gpus, world

# torch rounds each pinned buffer up to a power of two and keeps it for reuse, once its copy is done. So
# uploads go in chunks, and wait for the oldest when too many are under way.
_CHUNK_BYTES = 4 << 20
_MOST_PINNED_BYTES = 64 << 20
_SMALLEST_CHUNK_BYTES = 16 << 10  # What a smaller one counts as, which bounds the number of events.


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.uploads: deque[tuple[Any, int]] = deque()
        self.bytes = 0


_under_way = _UnderWay()


def moved(piece: torch.Tensor, device_type: str) -> torch.Tensor:
    """The piece on this rank's device of that type. An upload does not wait for the device, if it can."""
    device = world.local_device(device_type)
    if piece.device == device:
        return piece
    if not piece.numel():
        return torch.empty(piece.shape, dtype=piece.dtype, device=device)
    if not (piece.is_cpu and _can_pin(device.type)):
        return piece.to(device)
    if gpus.is_capturing():  # Each replay must read the user's memory, not a copy of today's values.
        return piece.to(device, non_blocking=True)
    result = torch.empty_like(piece, device=device)
    order = sorted(range(result.ndim), key=result.stride, reverse=True)
    for target, source in _chunks(result.permute(order), piece.permute(order)):
        _upload(target, source)
    return result


def _chunks(target: torch.Tensor, source: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Runs of a contiguous target, each with its part of the source."""
    if target.nbytes <= _CHUNK_BYTES:
        yield target, source
    elif rows := _CHUNK_BYTES // target[0].nbytes:
        yield from zip(target.split(rows), source.split(rows))
    else:
        for row in range(len(target)):
            yield from _chunks(target[row], source[row])


def _upload(target: torch.Tensor, source: torch.Tensor) -> None:
    size = max(1 << (source.nbytes - 1).bit_length(), _SMALLEST_CHUNK_BYTES)
    while _under_way.bytes + size > _MOST_PINNED_BYTES:
        event, freed = _under_way.uploads.popleft()
        _under_way.bytes -= freed
        if not event.query():
            event.synchronize()
    # A pinned source is copied too: the user may write to it while the upload is under way.
    pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    target.copy_(pinned.copy_(source), non_blocking=True)
    del pinned  # The allocator's own event for this buffer then comes before ours.
    backend = torch.get_device_module(target.device)
    event = backend.Event()
    event.record(backend.current_stream(target.device))
    _under_way.uploads.append((event, size))
    _under_way.bytes += size


@cache
def _can_pin(device_type: str) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device_type:
        return False
    try:
        torch.empty(1, device="cpu", pin_memory=True)
    except RuntimeError:
        return False
    return True

"""Short summaries of a tensor's values, for telling whether all ranks hold the same tensor.

Host memory gets an exact checksum. An accelerator's tensor gets a sketch instead, which stays on the
device until it can be read without waiting, and is compared within a tolerance, because the same kernel
may round differently on two devices.
"""

import math
import zlib
from collections import deque
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from globalmode.comm.link import as_bytes
from globalmode.comm.source import Source

_ROW = 4096
_ROW_WEIGHTS = np.random.PCG64(0).random_raw(_ROW) | np.uint64(1)
_CHUNK = 1 << 18
_MOST_WAITING = 4096
_MOST_BATCHES = 256  # Only a device without events gets this far behind.


def checksum(tensor: torch.Tensor) -> int:
    """A hash of a strided CPU tensor's bytes, in which every position counts."""
    # Through DLPack, as Tensor.numpy() would forbid resizing the storage from then on.
    data = np.from_dlpack(as_bytes(tensor.resolve_conj().resolve_neg().contiguous()))
    bulk = max(data.size - 4, 0) // (8 * _ROW) * (8 * _ROW)
    result = zlib.crc32(data[bulk:].data)
    if bulk:
        # Weighted sums are several times faster than CRC, but lose a word's top bits to overflow.
        # The second pass, four bytes on, has those bits at the bottom.
        for offset in 0, 4:
            rows = data[offset : offset + bulk].view(np.uint64).reshape(-1, _ROW)
            result = zlib.crc32(np.einsum("ij,j->i", rows, _ROW_WEIGHTS).data, result)
    return result


class Sketch(NamedTuple):
    """Two projections of a tensor, and how far rounding can move them."""

    first: float
    second: float
    tolerance: float

    def is_close(self, other: "Sketch") -> bool:
        distance = max(abs(self.first - other.first), abs(self.second - other.second))
        return distance <= max(self.tolerance, other.tolerance)


class Sketches:
    """Sketches on their way from the device to the comparison, oldest first."""

    def __init__(self) -> None:
        self.ready: list[tuple[Sketch, str, Source]] = []
        self._waiting: list[tuple[torch.Tensor, str, Source]] = []
        self._copying: deque[tuple[torch.Tensor, torch.cuda.Event | None, list[tuple[str, Source]]]] = deque()

    @property
    def outstanding(self) -> bool:
        return bool(self.ready or self._waiting or self._copying)

    def add(self, tensor: torch.Tensor, what: str, source: Source) -> None:
        sketch = _sketch(tensor)
        if len(self._waiting) == _MOST_WAITING:
            # Sketches add up, so that a long stretch without collectives takes no more memory.
            last, _, source = self._waiting.pop()
            sketch, what = last + sketch.to(last.device), "one of the plain tensors from here on"
        self._waiting.append((sketch, what, source))

    def advance(self, may_wait: bool) -> int:
        """Bring to the host what is there to be had, and count the sketches that are `ready`."""
        if self._waiting:
            device = self._waiting[0][0].device
            batch, event = torch.stack([sketch.to(device) for sketch, _, _ in self._waiting]), None
            if device.type == "cuda":
                batch, event = batch.to("cpu", non_blocking=True), torch.cuda.Event()
                event.record(torch.cuda.current_stream(device))
            self._copying.append((batch, event, [(what, source) for _, what, source in self._waiting]))
            self._waiting = []
        may_wait = may_wait or len(self._copying) > _MOST_BATCHES
        while self._copying:
            batch, event, labels = self._copying[0]
            if not (may_wait or (event is not None and event.query())):
                break
            if event is not None:
                event.synchronize()
            self.ready += [(Sketch(*row), *label) for row, label in zip(batch.cpu().tolist(), labels)]
            self._copying.popleft()
        return len(self.ready)


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    """The three numbers of a `Sketch`, on the tensor's device."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    relative = math.sqrt(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 1e-12
    weights = _weights(tensor.device)
    parts = []
    for index, chunk in enumerate(tensor.reshape(-1).split(_CHUNK)):
        # Masks hold infinities and the dtype's extremes, which would drown every other element.
        values = chunk.double().nan_to_num(nan=math.pi).clamp(-1e12, 1e12)
        projections = (weights[:, : len(values)] * values).sum(1)
        scale = 1 + math.sin(index) / 2  # So that the order of the chunks counts.
        parts.append(torch.cat([projections * scale, values.square().sum(0, keepdim=True)]))
    total = torch.stack(parts).sum(0)
    return torch.cat([total[:2], total[2:].sqrt() * relative])


@cache
def _weights(device: torch.device) -> torch.Tensor:
    """Two rows of numbers in [-1, 1] that look random, made on the device without a generator."""
    position = torch.arange(1, _CHUNK + 1, dtype=torch.float64, device=device)
    return torch.stack([position.square().sin(), position.square().cos()])

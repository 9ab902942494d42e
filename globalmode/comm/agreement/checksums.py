"""Short summaries of a tensor's values, for telling whether all ranks hold the same tensor.

Host memory gets an exact checksum. An accelerator's tensor gets a sketch instead, which stays on the
device until it can be read without waiting, and is compared within a tolerance, because the same kernel
may round differently on two devices.
"""

import ctypes
import math
import zlib
from collections import deque
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from globalmode.comm import gpus
from globalmode.comm.link import as_bytes
from globalmode.comm.source_lines import SourceLine

_ROW = 4096
_ROW_WEIGHTS = np.random.PCG64(0).random_raw(_ROW) | np.uint64(1)
_PERIOD = 1 << 18  # Of a sketch's weights.
_CHUNK = 1 << 24  # Elements converted at a time.
_FOLD = 256
# cuDNN convolves float32 as TF32 by default, which rounds operands by 2**-11, and ranks may pick different
# algorithms. This leaves room for that to grow through a network.
_TF32_TOLERANCE = 2**-7
_MOST_WAITING = 4096
_MOST_BATCHES = 256  # Only a device without events gets this far behind.


def checksum(tensor: torch.Tensor) -> int:
    """A hash of a strided CPU tensor's bytes, in which every position counts."""
    # By address, as Tensor.numpy() would forbid resizing the storage from then on.
    memory = as_bytes(tensor.resolve_conj().resolve_neg().contiguous())
    data = np.ctypeslib.as_array((ctypes.c_uint8 * len(memory)).from_address(memory.data_ptr()))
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


class _Waiting(NamedTuple):
    numbers: torch.Tensor
    stream: torch.cuda.Stream | None
    what: str
    source: SourceLine

    def on(self, device: torch.device) -> torch.Tensor:
        """The numbers, safe to use on the current stream, which may not be the one that made them."""
        if self.stream is not None and self.stream != (current := _stream_of(self.numbers)):
            assert current is not None
            current.wait_stream(self.stream)
            self.numbers.record_stream(current)
        return self.numbers.to(device)


class Sketches:
    """Sketches on their way from the device to the comparison, oldest first."""

    def __init__(self) -> None:
        self.ready: list[tuple[Sketch, str, SourceLine]] = []
        self._waiting: list[_Waiting] = []
        self._copying: deque[tuple[torch.Tensor, torch.cuda.Event | None, list[tuple[str, SourceLine]]]] = (
            deque()
        )

    @property
    def outstanding(self) -> bool:
        return bool(self.ready or self._waiting or self._copying)

    def add(self, tensor: torch.Tensor, what: str, source: SourceLine, is_weight: bool = False) -> None:
        """A weight is held to a closer tolerance, since it is loaded or drawn rather than computed."""
        numbers = _sketch(tensor, is_weight)
        if len(self._waiting) == _MOST_WAITING:
            # Sketches add up, so that a long stretch without collectives takes no more memory.
            last = self._waiting.pop()
            numbers = numbers + last.on(numbers.device)
            what, source = "one of the plain tensors from here on", last.source
        self._waiting.append(_Waiting(numbers, _stream_of(numbers), what, source))

    def advance(self, may_wait: bool) -> int:
        """Bring to the host what is there to be had, and count the sketches that are `ready`."""
        if not (self._waiting or self._copying) or gpus.is_capturing():
            return len(self.ready)
        if self._waiting:
            device = self._waiting[0].numbers.device
            batch, event = torch.stack([each.on(device) for each in self._waiting]), None
            if (stream := _stream_of(batch)) is not None:
                batch, event = batch.to("cpu", non_blocking=True), stream.record_event()
            self._copying.append((batch, event, [(each.what, each.source) for each in self._waiting]))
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


def _stream_of(tensor: torch.Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def _sketch(tensor: torch.Tensor, is_weight: bool) -> torch.Tensor:
    """The three numbers of a `Sketch`, on the tensor's device."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    relative = math.sqrt(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 1e-12
    if tensor.dtype == torch.float32 and not is_weight:
        relative = _TF32_TOLERANCE
    dtype = torch.float32 if tensor.is_floating_point() and tensor.itemsize <= 4 else torch.float64
    length = next((length for length in (1 << 10, 1 << 14) if tensor.numel() <= length), _PERIOD)
    weights = _weights(tensor.device, dtype, _stream_of(tensor), length)
    norms, parts = [], []
    for chunk in tensor.reshape(-1).split(_CHUNK):
        values = chunk.to(dtype, copy=True)
        if chunk.is_floating_point():
            # Masks hold infinities and the dtype's extremes, which would drown every other element.
            values.nan_to_num_(nan=math.pi).clamp_(-1e12, 1e12)
        norms.append(torch.linalg.vector_norm(values))
        parts.append(_folded(values, weights[0]))
    values, norm = parts[0], norms[0]
    if len(parts) > 1:
        values, norm = _folded(torch.cat(parts), weights[1]), torch.linalg.vector_norm(torch.stack(norms))
    return torch.cat([(weights[:, : len(values)] * values).sum(1), norm[None] * relative])


def _folded(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """At most one period of weighted sums of neighbours, with about the same norm. Overwrites `values`."""
    while len(values) > _PERIOD:
        if missing := -len(values) % _PERIOD:
            values = torch.nn.functional.pad(values, (0, missing))
        values = values.view(-1, _PERIOD).mul_(weights).view(-1, _FOLD).sum(1)
    return values


@lru_cache(maxsize=24)
def _weights(
    device: torch.device, dtype: torch.dtype, stream: torch.cuda.Stream | None, length: int
) -> torch.Tensor:
    """Two rows of numbers in [-1, 1] that look random, made without a generator, for use on that stream."""
    position = torch.arange(1, length + 1, dtype=torch.float64, device=device)
    return torch.stack([position.square().sin(), position.square().cos()]).to(dtype)

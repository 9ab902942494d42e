"""Summing partial gradients in buckets while the backward pass goes on."""

import math
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.boxing import PendingSum, start_sum
from globalmode.boxing.memory import with_huge_pages
from globalmode.comm import agreement, world
from globalmode.errors import GlobalModeError
from globalmode.layouts import Placement
from globalmode.sbp import Sbp
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.half_terms import HALVES, unrounded_terms
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import before_use, can_watch, mark_written, piece_of
from globalmode.tensor.spec import TensorSpec

BUCKET_BYTES = 16 << 20
_OWN_BUCKET_BYTES = 4 << 20  # a gradient this large is summed by itself, so buckets waste little room
_SMALL_BYTES = 256 << 10  # a gradient this small is copied out, so that it does not keep a bucket alive
_ALIGNMENT = 64
_OURS = "_globalmode_bucket"  # marks the storage of a bucket


class _Bucket:
    """Flat memory that gradients are copied into as they come, and that is summed in one collective."""

    def __init__(self, spec: TensorSpec, elements: int, for_leader: bool) -> None:
        self.layout, self.for_leader = spec.layout, for_leader
        self.flat = new_bucket(elements, summed_as(spec.dtype), spec.device)
        self.used = 0
        self.deliveries: list[tuple[Tensor, Tensor]] = []  # each a gradient, and the slot to add to it
        self.sum: PendingSum | None = None

    def take(self, spec: TensorSpec) -> Tensor | None:
        """Room for a piece of this spec, if there is any left."""
        start = self.used
        if spec.nbytes >= _SMALL_BYTES:  # it may become a `.grad`, on which kernels like to be aligned
            start += -start % (_ALIGNMENT // self.flat.element_size())
        stop = start + math.prod(spec.piece_shape)
        if stop > len(self.flat):
            return None
        if start > self.used:
            self.flat[self.used : start].zero_()
        self.used = stop
        return self.flat.as_strided(spec.piece_shape, spec.piece_stride, start)

    def finish(self, is_abandoned: bool) -> None:
        """Deliver the sums. A gradient whose sum cannot be had becomes NaN, rather than stay a rank's own."""
        try:
            if self.sum is not None:
                self.sum.wait()
        except GlobalModeError:
            if not is_abandoned:
                raise
            self.sum = None
        if self.sum is None:
            self.flat.fill_(math.nan)
        for grad, slot in self.deliveries:
            grad.add_(slot.to(grad.dtype))


def new_bucket(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    flat = with_huge_pages(torch.empty(elements, dtype=dtype, device=device))
    vars(flat.untyped_storage())[_OURS] = True
    return flat


def summed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


class PendingGradient(NamedTuple):
    tensor: Tensor
    """It holds the sum once `finish` has returned."""
    is_in_bucket: bool
    """Whether the collective writes straight into it. Until then, nothing else may be added to it."""


class _Key(NamedTuple):
    """What the gradients in one bucket have in common."""

    placement: Placement
    sbp: tuple[Sbp, ...]
    dtype: torch.dtype
    is_alone: bool
    for_leader: bool


class _Buckets:
    def __init__(self) -> None:
        self._open: dict[_Key, _Bucket] = {}
        self._started: list[_Bucket] = []
        self._written: list[GlobalTensor] = []
        self._watches = ExitStack()
        self._errors_shared = 0

    def start(self, grad: GlobalTensor, spec: TensorSpec, is_global: bool) -> PendingGradient:
        """Memory, laid out as `spec`, that will hold the sum of `grad`."""
        key = _key(spec, grad, is_global)
        bucket, slot = self._enter(key, grad, spec)
        is_in_bucket = spec.nbytes >= _SMALL_BYTES and slot.dtype == spec.dtype
        result = slot if is_in_bucket else spec.empty().fill_(-0.0)
        if not is_in_bucket:
            bucket.deliveries.append((result, slot))
        self._start_if_full(key)
        return PendingGradient(result, is_in_bucket)

    def add(
        self, grad: GlobalTensor, spec: TensorSpec, held: Tensor, overwrite: bool
    ) -> PendingGradient | None:
        """Add the sum of `grad` to an existing gradient, if reads of that can be made to wait."""
        if not _can_guard(held, spec):
            return None
        piece = piece_of(held) if isinstance(held, GlobalTensor) else held.detach()
        key = _key(spec, grad, isinstance(held, GlobalTensor))
        bucket, slot = self._enter(key, grad, spec)
        bucket.deliveries.append((piece.fill_(-0.0) if overwrite else piece, slot))
        if isinstance(held, GlobalTensor):
            self._watches.enter_context(before_use(held, self.finish))
            self._written.append(held)
        self._start_if_full(key)
        return PendingGradient(held, is_in_bucket=False)

    def finish(self) -> None:
        if not (self._open or self._started):
            return
        world.link()  # raises in a second thread
        self._watches.close()
        # After an error in one rank's rows, the ranks have filled their buckets with different gradients.
        is_abandoned = self._errors_shared != agreement.errors_shared()
        buckets, unstarted = [*self._started, *self._open.values()], list(self._open.values())
        written, self._written, self._started, self._open = self._written, [], [], {}
        with _torch.no_torch_function(), torch.no_grad():
            try:
                for bucket in () if is_abandoned else unstarted:
                    _launch(bucket)
                while buckets:
                    buckets[0].finish(is_abandoned)
                    del buckets[0]
            finally:
                for bucket in buckets:
                    bucket.finish(is_abandoned=True)
            for tensor in written:
                mark_written(tensor)

    def _enter(self, key: _Key, grad: GlobalTensor, spec: TensorSpec) -> tuple[_Bucket, Tensor]:
        """Copy this rank's term into a bucket."""
        if self._errors_shared != agreement.errors_shared():
            self.finish()
            self._errors_shared = agreement.errors_shared()
        slot = self._open[key].take(spec) if key in self._open else None
        if slot is None:
            self._start(key)
            size = spec.shape.numel() if key.is_alone else BUCKET_BYTES // summed_as(spec.dtype).itemsize
            self._open[key] = _Bucket(spec_of(grad), size, key.for_leader)
            slot = self._open[key].take(spec)
            assert slot is not None
        terms = unrounded_terms(grad)
        return self._open[key], slot.copy_(piece_of(grad) if terms is None else terms)

    def _start_if_full(self, key: _Key) -> None:
        if key.is_alone:
            self._start(key)

    def _start(self, key: _Key) -> None:
        if (bucket := self._open.pop(key, None)) is not None:
            self._started.append(bucket)
            _launch(bucket)


def _can_guard(held: Tensor, spec: TensorSpec) -> bool:
    """Whether reads of the existing gradient `held` can be made to wait for its sum."""
    if isinstance(held, GlobalTensor):
        return spec_of(held).sharding == spec.sharding and can_watch(held)
    return is_own_memory(held)


def is_own_memory(held: Tensor) -> bool:
    """False for a slice of the user's flat buffer, which can also be read through that buffer."""
    if type(held) is not Tensor or held.layout != torch.strided:
        return False
    memory = held.untyped_storage()
    return memory.nbytes() == held.nbytes or is_bucket(memory)


def is_bucket(memory: torch.UntypedStorage) -> bool:
    return _OURS in vars(memory)


def _launch(bucket: _Bucket) -> None:
    bucket.sum = start_sum(bucket.flat[: bucket.used], bucket.layout, for_leader=bucket.for_leader)


def _key(spec: TensorSpec, grad: GlobalTensor, is_global: bool) -> _Key:
    term = spec_of(grad)
    is_alone, for_leader = spec.nbytes >= _OWN_BUCKET_BYTES, world.is_led and not is_global
    return _Key(term.layout.placement, term.layout.sbp, term.dtype, is_alone, for_leader)


buckets = _Buckets()

"""Giving each leaf a gradient in its own layout, summing partial gradients in buckets while backward goes on.

Autograd stores a gradient through a handful of ops, and those reach the router like any other. So no hook
has to be put on any parameter, and a weight is served however far behind plain ops it lies.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.boxing import PendingSum, start_sum
from globalmode.boxing.memory import with_huge_pages
from globalmode.comm import world
from globalmode.dispatch.arguments import Args
from globalmode.tensor import strides
from globalmode.tensor.base import GlobalTensor, wrap
from globalmode.tensor.crossings import owned, piece_in
from globalmode.tensor.form import Form, form_of
from globalmode.tensor.sharding import Sharding, everywhere, unpartial
from globalmode.tensor.strides import Ints

aten = torch.ops.aten

STORING_OPS = frozenset(
    [
        aten.detach.default,
        aten.clone.default,
        aten.new_empty_strided.default,
        aten.copy_.default,
        aten.add_.Tensor,
        aten.add.Tensor,
    ]
)
_BUCKET_BYTES = 16 << 20
_OWN_BUCKET_BYTES = 4 << 20  # a gradient this large is summed by itself, so buckets waste little room
_SMALL_BYTES = 256 << 10  # a gradient this small is copied out, so that it does not keep a bucket alive
_ALIGNMENT = 64


class _Bucket:
    """Flat memory that gradients are copied into as they come, and that is summed in one collective."""

    def __init__(self, form: Form, nbytes: int) -> None:
        self.layout = form.layout
        self.flat = with_huge_pages(
            torch.empty(nbytes // form.dtype.itemsize, dtype=form.dtype, device=form.device)
        )
        self.used = 0
        self.deliveries: list[tuple[Callable[[Tensor], object], Tensor]] = []
        self.sum: PendingSum | None = None

    def take(self, form: Form) -> Tensor | None:
        """Room for a piece of this form, if there is any left."""
        start = self.used
        if form.nbytes >= _SMALL_BYTES:  # it may become a `.grad`, on which kernels like to be aligned
            start += -start % (_ALIGNMENT // form.dtype.itemsize)
        stop = start + math.prod(form.piece_shape)
        if stop > len(self.flat):
            return None
        if start > self.used:
            self.flat[self.used : start].zero_()
        self.used = stop
        return self.flat.as_strided(form.piece_shape, form.piece_stride, start)


class _Reducer:
    """The buckets of one backward pass. Only that pass holds it, so one that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.open: dict[object, _Bucket] = {}
        self.started: list[_Bucket] = []
        self.leaves: set[int] = set()
        _torch.after_backward(self.finish)

    def add(self, grad: GlobalTensor, form: Form, deliver: Callable[[Tensor], object] | None) -> Tensor:
        """Memory, laid out as `form`, that holds the sum when the pass ends. `deliver` then gets it."""
        term = grad._part.form
        is_alone = form.nbytes >= _OWN_BUCKET_BYTES
        key = (term.layout.placement, term.layout.sbp, term.dtype, is_alone)
        slot = self.open[key].take(form) if key in self.open else None
        if slot is None:
            self._start(key)
            self.open[key] = _Bucket(term, form.nbytes if is_alone else _BUCKET_BYTES)
            slot = self.open[key].take(form)
            assert slot is not None
        slot.copy_(grad._part.read())
        if deliver is not None:
            self.open[key].deliveries.append((deliver, slot))
        if is_alone:
            self._start(key)
        return slot

    def _start(self, key: object) -> None:
        if (bucket := self.open.pop(key, None)) is not None:
            bucket.sum = start_sum(bucket.flat[: bucket.used], bucket.layout)
            self.started.append(bucket)

    def finish(self) -> None:
        with _torch.no_torch_function(), torch.no_grad():
            for key in list(self.open):
                self._start(key)
            while self.started:
                bucket = self.started.pop(0)
                assert bucket.sum is not None
                bucket.sum.wait()
                for deliver, total in bucket.deliveries:
                    deliver(total)
        self.leaves.clear()


_reducers: WeakValueDictionary[int, _Reducer] = WeakValueDictionary()


def leaf_being_served(caller: FrameType | None) -> Tensor | None:
    """The leaf whose gradient autograd itself is storing, as opposed to a hook that runs just before."""
    if caller is not None and caller.f_code.co_name != _torch.ENGINE_FRAME:
        return None
    leaf: Tensor | None = getattr(_torch.current_node(), "variable", None)
    return leaf


@lru_cache(maxsize=4096)
def _forms(
    own: Sharding | None, device_type: str, shape: Ints, stride: Ints, dtype: torch.dtype, grad: Form | None
) -> tuple[Form, bool]:
    """The form of a leaf's gradient, and whether `grad` needs only summing to have it."""
    sharding = everywhere(device_type, shape) if own is None else Sharding(unpartial(own.layout), own.cycles)
    form = form_of(sharding, dtype, strides.dense(shape, stride))
    if grad is None or not grad.layout.is_partial or grad.layout.cuts:
        return form, False
    # Ranks outside a placement hold nothing, and so would fill their buckets at another pace.
    is_everywhere = len(form.layout.placement.flat) == world.world_size()
    return form, is_everywhere and unpartial(grad.layout) == form.layout


def store(op: Op, args: Args, leaf: Tensor) -> Any:
    """Carry out one of the `STORING_OPS` for `leaf`, or return NotImplemented if it needs no care."""
    this_pass = _torch.backward_pass_id()
    for pass_id, outer in _reducers.items():
        if pass_id != this_pass and id(leaf) in outer.leaves:  # reentrant checkpointing nests passes
            outer.finish()

    own = leaf._part.form.sharding if isinstance(leaf, GlobalTensor) else None
    grad, is_update = args[-1], len(args) == 2
    given = grad._part.form if isinstance(grad, GlobalTensor) else None
    form, is_term = _forms(own, leaf.device.type, tuple(leaf.shape), leaf.stride(), leaf.dtype, given)

    def finished(piece: Tensor) -> Tensor:
        return piece if own is None else wrap(piece, form)

    if op is aten.new_empty_strided.default:
        return finished(form.empty())
    if given is None or given.shape != form.shape or (own is not None and given.sharding == form.sharding):
        return NotImplemented
    if op is aten.add.Tensor:
        return NotImplemented if own else piece_in(args[0], form.sharding) + piece_in(grad, form.sharding)
    held = args[0] if is_update else None
    can_wait = is_term and op is not aten.clone.default and not _torch.has_accumulation_hooks(leaf)
    if not can_wait or (isinstance(held, GlobalTensor) and held.global_layout != form.layout):
        return (
            NotImplemented
            if is_update
            else finished(owned(piece_in(grad, form.sharding), form, grad._part.read()))
        )

    reducer = _reducers.get(this_pass) or _reducers.setdefault(this_pass, _Reducer())
    reducer.leaves.add(id(leaf))
    if held is None and form.nbytes >= _SMALL_BYTES:
        return finished(reducer.add(grad, form, None))
    result = finished(form.empty()) if held is None else held
    piece = result._part.read() if isinstance(result, GlobalTensor) else result
    reducer.add(grad, form, piece.add_ if op is aten.add_.Tensor else piece.copy_)
    return result

"""Giving each leaf a gradient in its own layout, summing partial gradients in buckets while backward goes on.

Autograd stores a gradient through a handful of ops, and those reach the router like any other. So no hook
has to be put on any parameter, and a weight is served however far behind plain ops it lies.
"""

from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.boxing import start_sum
from globalmode.dispatch.arguments import Args
from globalmode.layouts import Layout
from globalmode.tensor.base import GlobalTensor, wrap
from globalmode.tensor.crossings import form_in, owned, piece_in
from globalmode.tensor.sharding import Sharding, everywhere, unpartial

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
_BUCKET_BYTES = 8 << 20


@dataclass
class _Bucket:
    layout: Layout
    pieces: list[Tensor] = field(default_factory=list)
    destinations: list[tuple[Tensor, bool]] = field(default_factory=list)  # and whether to add to each
    nbytes: int = 0
    sum: Any = None

    def start(self) -> None:
        first, sizes = self.pieces[0], [piece.numel() for piece in self.pieces]
        flat = torch.empty(sum(sizes), dtype=first.dtype, device=first.device)
        slots = [slot.view(piece.shape) for slot, piece in zip(flat.split(sizes), self.pieces)]
        for slot, piece in zip(slots, self.pieces):
            slot.copy_(piece)
        self.pieces = slots
        self.sum = start_sum(flat, self.layout)

    def finish(self) -> None:
        self.sum.wait()
        for (destination, adds), total in zip(self.destinations, self.pieces):
            if adds:
                destination.add_(total)
            else:
                destination.copy_(total)
        self.pieces = []


class _Reducer:
    """The buckets of one backward pass. Only that pass holds it, so one that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.open: dict[object, _Bucket] = {}
        self.started: list[_Bucket] = []
        _torch.after_backward(self.finish)

    def add(self, grad: GlobalTensor, destination: Tensor, adds: bool) -> None:
        form = grad._part.form
        key = (form.layout.placement, form.layout.sbp, form.dtype)
        bucket = self.open.get(key) or self.open.setdefault(key, _Bucket(form.layout))
        bucket.pieces.append(grad._part.read())
        bucket.destinations.append((destination, adds))
        bucket.nbytes += form.nbytes
        if bucket.nbytes >= _BUCKET_BYTES:
            self._start(key)

    def _start(self, key: object) -> None:
        self.started.append(self.open.pop(key))
        self.started[-1].start()

    def finish(self) -> None:
        with _torch.no_torch_function(), torch.no_grad():
            for key in list(self.open):
                self._start(key)
            for bucket in self.started:
                bucket.finish()


_reducers: WeakValueDictionary[int, _Reducer] = WeakValueDictionary()


def leaf_being_served(caller: FrameType | None) -> Tensor | None:
    """The leaf whose gradient autograd itself is storing, as opposed to a hook that runs just before."""
    if caller is not None and caller.f_code.co_name != _torch.ENGINE_FRAME:
        return None
    leaf: Tensor | None = getattr(_torch.current_node(), "variable", None)
    return leaf


def store(op: Op, args: Args, leaf: Tensor) -> Any:
    """Carry out one of the `STORING_OPS` for `leaf`, or return NotImplemented if it needs no care."""
    if isinstance(leaf, GlobalTensor):
        layout, cycles = leaf._part.form.sharding
        form = form_in(leaf, Sharding(unpartial(layout), cycles))
    else:
        form = form_in(leaf, everywhere(leaf.device.type, tuple(leaf.shape)))

    def finished(piece: Tensor) -> Tensor:
        return wrap(piece, form) if isinstance(leaf, GlobalTensor) else piece

    if op is aten.new_empty_strided.default:
        return finished(form.empty())
    grad, is_update = args[-1], len(args) == 2
    if not isinstance(grad, GlobalTensor) or grad.shape != leaf.shape:
        return NotImplemented
    layout = grad.global_layout
    is_ready = isinstance(leaf, GlobalTensor) and grad._part.form.sharding == form.sharding
    if is_ready or (op is aten.add.Tensor and isinstance(leaf, GlobalTensor)):
        return NotImplemented
    if op is aten.add.Tensor:
        return piece_in(args[0], form.sharding) + piece_in(grad, form.sharding)
    can_wait = (
        layout.is_partial
        and unpartial(layout) == form.layout
        and not layout.cuts
        and op is not aten.clone.default
        and not _torch.has_accumulation_hooks(leaf)
        and (not is_update or not isinstance(args[0], GlobalTensor) or args[0].global_layout == form.layout)
    )
    if not can_wait:
        return (
            NotImplemented
            if is_update
            else finished(owned(piece_in(grad, form.sharding), form, grad._part.read()))
        )

    result = args[0] if is_update else finished(form.empty())
    reducer = _reducers.get(_torch.backward_pass_id()) or _reducers.setdefault(
        _torch.backward_pass_id(), _Reducer()
    )
    reducer.add(
        grad, result._part.read() if isinstance(result, GlobalTensor) else result, op is aten.add_.Tensor
    )
    return result

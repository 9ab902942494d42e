"""Random ops. Every rank draws what one process would, from the same stream, and keeps its piece."""

from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.comm import agreement, tracing, world
from globalmode.dispatch import tape
from globalmode.dispatch.arguments import Args, Kwargs, name_of, operands, replaced, written
from globalmode.dispatch.factories import following
from globalmode.dispatch.whole import run_whole
from globalmode.tensor.base import GlobalTensor, wrap
from globalmode.tensor.crossings import owned, piece_in
from globalmode.tensor.form import Form, can_be_global
from globalmode.tensor.sharding import everywhere

aten = torch.ops.aten


def draw(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tape.mark(op)
    tensors, name = operands(args, kwargs), name_of(op)
    first = tensors[0]
    if len(tensors) == 1 and isinstance(first, GlobalTensor) and first is args[0]:
        if name == "native_dropout":
            return _dropout(first, *args[1:])
        if name == "multinomial" and (sample := _multinomial(first, *args[1:], **kwargs)) is not None:
            return sample
        if written(op, args, kwargs) == [0] and not name.startswith("rrelu"):
            whole = op(_blank(first), *args[1:], **kwargs)
            note_draw(whole, name)
            first._part.assign(whole, everywhere(whole.device.type, tuple(whole.shape)))
            return first
        if name.endswith("_like") or op is aten.bernoulli.p:
            if kwargs.get("device") is not None and kwargs["device"].type != "meta":
                kwargs = {**kwargs, "device": world.local_device(kwargs["device"].type)}
            whole = op(_blank(first), *args[1:], **kwargs)
            note_draw(whole, name)
            return _piece_like(whole, first._part.form)

    split = [
        t._part.form for t in tensors if isinstance(t, GlobalTensor) and not t._part.form.layout.is_broadcast
    ]
    if not split:
        return run_whole(op, args, kwargs)
    tracing.record_fallback(str(op))
    result = run_whole(op, args, kwargs)
    return replaced(result, lambda t: t if any(t is given for given in tensors) else _piece_like(t, split[0]))


def note_draw(whole: Tensor, name: str) -> None:
    """A few of the numbers are enough to show whether ranks share a seed."""
    if can_be_global(whole) and whole.numel():
        sample = whole[(0,) * (whole.ndim - 1)][:64] if whole.ndim else whole
        agreement.note_tensor(sample, f"the numbers drawn by {name} (seed every rank alike)")


def _blank(tensor: GlobalTensor) -> Tensor:
    """Uninitialised memory with the whole tensor's strides, which decide the order of the draws."""
    form = tensor._part.form
    return torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device=form.device)


def _piece_like(whole: Tensor, pattern: Form) -> Tensor:
    if not can_be_global(whole):
        return whole
    form = following(pattern, whole.shape, whole.stride(), whole.dtype, whole.device.type)
    source = whole._part.read() if isinstance(whole, GlobalTensor) else whole
    return wrap(owned(piece_in(whole, form.sharding), form, source), form)


def _dropout(x: GlobalTensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    _, whole = aten.native_dropout.default(_blank(x), p, train)
    note_draw(whole, "dropout")
    mask = _piece_like(whole, x._part.form)
    scale = 1.0 if train is False else 0.0 if p == 1 else 1 / (1 - p)
    return aten.native_dropout_backward.default(x, mask, scale), mask


def _multinomial(
    weights: GlobalTensor, count: int, replacement: bool = False, generator: torch.Generator | None = None
) -> Tensor | None:
    """torch's own method where it needs no cumulative sums: the largest weights over exponential draws."""
    layout = weights.global_layout
    is_by_rows = weights.ndim == 2 and list(layout.cuts) == [0] and not layout.is_partial
    if not is_by_rows or not weights.is_floating_point() or not 0 < count <= weights.shape[1]:
        return None
    if replacement and count > 1:
        return None
    piece = weights._part.read()
    if piece.numel():
        is_valid = (piece.max() < torch.inf) & (piece.min() >= 0) & (piece.sum(1) > 0).all()
        aten._assert_async.msg(
            is_valid, "probability tensor contains `inf`, `nan`, an element < 0 or a row of 0"
        )
    scores = weights / torch.empty_like(weights).exponential_(1, generator=generator)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices

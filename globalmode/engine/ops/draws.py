"""Random ops. Every rank draws what one process would, from the same stream, and keeps its piece."""

from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, name_of, operands, replaced, written
from globalmode.comm import agreement, tracing, world
from globalmode.engine import op_log, value_checks
from globalmode.engine.ops.factories import following
from globalmode.engine.ops.fallback import run_whole
from globalmode.engine.plain_tensors import compare_draw
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_in, piece_of, write
from globalmode.tensor.sharding import everywhere
from globalmode.tensor.spec import TensorSpec, can_be_global
from globalmode.tensor.wrapping import owned, wrap

aten = torch.ops.aten


def draw(op: Op, args: Args, kwargs: Kwargs) -> Any:
    op_log.mark(op)
    tensors, name = operands(args, kwargs), name_of(op)
    first = tensors[0]
    if len(tensors) == 1 and isinstance(first, GlobalTensor) and first is args[0]:
        if name == "native_dropout":
            return _dropout(first, *args[1:])
        if name == "multinomial" and (sample := _multinomial(first, *args[1:], **kwargs)) is not None:
            return sample
        if written(op, args, kwargs) == [0] and not name.startswith("rrelu"):
            whole = op(_blank(first), *args[1:], **kwargs)
            compare_draw(whole, name)
            write(first, whole, everywhere(whole.device.type, tuple(whole.shape)))
            return first
        if name.endswith("_like") or op is aten.bernoulli.p:
            if kwargs.get("device") is not None and kwargs["device"].type != "meta":
                kwargs = {**kwargs, "device": world.local_device(kwargs["device"].type)}
            whole = op(_blank(first), *args[1:], **kwargs)
            compare_draw(whole, name)
            return _piece_like(whole, spec_of(first))

    split = [spec_of(t) for t in tensors if isinstance(t, GlobalTensor) and not t.global_layout.is_broadcast]
    if not split:
        return run_whole(op, args, kwargs)
    tracing.record_fallback(str(op))
    result = run_whole(op, args, kwargs)
    return replaced(result, lambda t: t if any(t is given for given in tensors) else _piece_like(t, split[0]))


def _blank(tensor: GlobalTensor) -> Tensor:
    """Uninitialised memory with the whole tensor's strides, which decide the order of the draws."""
    spec = spec_of(tensor)
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)


def _piece_like(whole: Tensor, pattern: TensorSpec) -> Tensor:
    if not can_be_global(whole):
        return whole
    spec = following(pattern, whole.shape, whole.stride(), whole.dtype, whole.device.type)
    source = piece_of(whole) if isinstance(whole, GlobalTensor) else whole
    return wrap(owned(piece_in(whole, spec.sharding), spec, source), spec)


def _dropout(x: GlobalTensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    _, whole = aten.native_dropout.default(_blank(x), p, train)
    compare_draw(whole, "dropout")
    mask = _piece_like(whole, spec_of(x))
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
    piece = piece_of(weights)
    try:
        if piece.numel():
            is_valid = (piece.max() < torch.inf) & (piece.min() >= 0)
            aten._assert_async.msg(is_valid, "probability tensor contains either `inf`, `nan` or element < 0")
            is_valid = (piece.sum(1) > 0).all()
            aten._assert_async.msg(is_valid, "invalid multinomial distribution (sum of probabilities <= 0)")
    except Exception as error:
        agreement.raise_everywhere(error)
    if piece.is_cpu:
        value_checks.make()
    scores = weights / torch.empty_like(weights).exponential_(1, generator=generator)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices

"""Convolution of an input that is split in space: strided, dilated, grouped or transposed, and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.boxing.halos import Span
from globalmode.comm import tracing, world
from globalmode.engine.decompositions.helpers import assembled
from globalmode.engine.decompositions.windows import (
    Windows,
    along,
    cut_in_space,
    results_of,
    whole_on,
    with_value,
)
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.rules.convolution import count_flops
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.spec import make_spec

aten = torch.ops.aten
_forward = aten.convolution.default


class _Convolution(Windows):
    """A block brings its own zeros, so its convolution has no padding along the split dimension."""

    def __init__(
        self, x: Tensor, dim: int, weight: Tensor, shape: Sequence[int], settings: Sequence[Any]
    ) -> None:
        strides, padding, dilation, is_transposed, extra, groups = settings
        axis, count = dim - 2, x.ndim - 2
        stride, pad = along(strides, axis), along(padding, axis)
        reach = along(dilation, axis) * (weight.shape[dim] - 1)

        def needs(start: int, stop: int) -> Span:
            if is_transposed:  # The block's result has to span these rows, also where its windows leave gaps.
                first = min((start + pad) // stride, -((reach - start - pad) // stride))
                return first, max((stop - 1 + pad) // stride, -((reach + 1 - stop - pad) // stride)) + 1
            return start * stride - pad, (stop - 1) * stride - pad + reach + 1

        super().__init__(x, dim, shape, needs)
        low, high = self.halos.span
        self.first = low * stride - pad if is_transposed else self.start
        self.length = (high - low - 1) * stride + reach + 1 if is_transposed else self.stop - self.start
        padding, extra = (with_value(values, axis, count, 0) for values in (padding, extra or [0]))
        self.settings = strides, padding, dilation, is_transposed, extra, groups
        self.stride, self.reach = stride, reach

    def of_piece_first(self, piece: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Convolve the piece while the halos travel, with zeros in their place, and then redo its edges.

        That spares a copy of the piece, but reads the weights again for each edge. None if that costs more,
        or if the piece does not give just this rank's rows.
        """
        strides, padding, dilation, is_transposed, extra, groups = self.settings
        if self.is_idle or is_transposed or self.halos.is_local or piece.numel() <= weight.numel():
            return None
        dim, stride, window, (low, high) = self.dim, self.stride, self.reach + 1, self.halos.span
        begin, end = (self.source.layout.region(world.rank()) or ())[dim]
        above, below = begin - low, max(high - end, 0)
        top, bottom = -(-above // stride) * (begin > 0), -(-below // stride) * (end < self.x.shape[dim])
        fits = above >= 0 and (end - begin + 2 * above - window) // stride + 1 == self.length
        if not fits or 2 * (top + bottom) > self.length:
            return None
        wait, padding = self.halos.fetch(piece), with_value(padding, dim - 2, piece.ndim - 2, above)
        try:
            rows: Tensor = _forward(piece, weight, bias, strides, padding, dilation, False, extra, groups)
        finally:
            parts = wait()
        for first, count in (0, top), (self.length - bottom, bottom):
            if count:
                edge = self.halos.rows(piece, parts, first * stride, (first + count - 1) * stride + window)
                rows.narrow(dim, first, count).copy_(_forward(edge, weight, bias, *self.settings))
        return rows


def _cut(x: Tensor, weight: Tensor) -> int | None:
    return cut_in_space(x, x.ndim - 2, mixes_channels=True) if x.ndim == weight.ndim > 2 else None


@decomposes("convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    dim = _cut(x, weight)
    if dim is None or (meta := results_of(aten.convolution.default, (x, weight, bias, *settings))) is None:
        return NotImplemented
    strides, _, dilation, _, extra, _ = settings
    if along(extra or [0], dim - 2) >= max(along(strides, dim - 2), along(dilation, dim - 2)):
        return NotImplemented  # for torch's error
    plan = _Convolution(x, dim, weight, meta.shape, settings)
    if tracing.listeners:
        plan.record_work(count_flops(x, weight, settings))
    piece = piece_in(x, plan.source)
    weights = whole_on(weight, plan.source), None if bias is None else whole_on(bias, plan.source)
    if (rows := plan.of_piece_first(piece, *weights)) is None:
        block = plan.halos.block(piece)
        rows = None if plan.is_idle else _forward(block, *weights, *plan.settings)
    return plan.result(rows, plan.first, meta)


@decomposes("convolution_backward")
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> Any:
    op, dim, (*settings, mask) = aten.convolution_backward.default, _cut(x, weight), rest
    if dim is None or (metas := results_of(op, (grad, x, weight, bias_sizes, *rest))) is None:
        return NotImplemented
    plan = _Convolution(x, dim, weight, grad.shape, settings)
    plan.record_work(count_flops(x, weight, settings) * sum(mask[:2]))
    own, block, whole = piece_in(grad, plan.target), plan.block(), whole_on(weight, plan.source)
    terms: Sequence[Any] = [block, None, None]
    if not plan.is_idle:
        margins = [plan.start - plan.first, plan.first + plan.length - plan.stop]
        own = aten.constant_pad_nd(own, [0, 0] * (x.ndim - 1 - dim) + margins) if any(margins) else own
        terms = op(own, block, whole, bias_sizes, *plan.settings, mask)
    results: list[Tensor | None] = [None] * 3
    if mask[0]:
        piece = make_spec(plan.source, metas[0].dtype, metas[0].stride).empty()
        results[0] = assembled(
            plan.halos.add_up(terms[0], piece), plan.source, metas[0].dtype, metas[0].stride
        )
    for position in (1, 2):
        if mask[position]:
            results[position] = plan.summed(terms[position], metas[position])
    return tuple(results)

"""Pooling, resampling and padding along a split dimension of space or time.

A rank runs the op as it is on a block of rows that starts on a stride, and keeps those results that the
block's own ends have not touched.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.boxing.halos import Span
from globalmode.comm import world
from globalmode.engine.decompositions.helpers import accumulator, assembled, is_cut, sharding_of
from globalmode.engine.decompositions.windows import Windows, along, cut_in_space, results_of, with_value
from globalmode.engine.propagation.decomposition_table import decomposes_with_op
from globalmode.engine.propagation.results import ResultMeta
from globalmode.layouts import Layout
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.sharding import Sharding


def _pooling(ops: str, ndim: int, *, is_max: bool) -> None:
    @decomposes_with_op(ops)
    def pool(op: Op, x: Tensor, kernel: Sequence[int], strides: Sequence[int], *rest: Any) -> Any:
        dim = cut_in_space(x, ndim)
        if dim is None or (metas := results_of(op, (x, kernel, strides, *rest))) is None:
            return NotImplemented
        axis, size, meta = dim - x.ndim + ndim, x.shape[dim], metas[0] if is_max else metas
        stride, pad = along(strides or kernel, axis), along(rest[0], axis)
        width = (along(rest[1], axis) if is_max else 1) * (along(kernel, axis) - 1) + 1

        def needs(start: int, stop: int) -> Span:
            # torch refuses a block that is shorter than a window, even if padding would make up for that.
            low = max(min(start + -pad // stride, (size - width) // stride), 0) * stride
            return low, min(max((stop - 1) * stride - pad, low) + width, size)

        plan = Windows(x, dim, meta.shape, needs)
        block, (low, high) = plan.block(), plan.halos.span
        rows = None if plan.is_idle else op(block, kernel, strides, *rest)
        if not is_max:
            return plan.result(rows, low // stride, meta)
        values, indices = rows or (None, None)
        if indices is not None:  # They count the elements of a plane.
            inner = math.prod(x.shape[dim + 1 :])
            indices = indices + (indices // ((high - low) * inner) * (size - high + low) + low) * inner
        return plan.result(values, low // stride, meta), plan.result(indices, low // stride, metas[1])


for n in (2, 3):
    _pooling(f"max_pool{n}d_with_indices", n, is_max=True)
    _pooling(f"avg_pool{n}d", n, is_max=False)


@decomposes_with_op(
    " ".join(f"upsample_nearest{n}d.default _upsample_nearest_exact{n}d.default" for n in (1, 2, 3))
)
def nearest(op: Op, x: Tensor, sizes: Sequence[int], *scales: float | None) -> Any:
    dim = cut_in_space(x, len(sizes))
    if dim is None or (meta := results_of(op, (x, sizes, *scales))) is None:
        return NotImplemented
    shape, factors = x.shape[2:], [new / old for new, old in zip(sizes, x.shape[2:])]
    if all(f >= 1 and math.log2(f).is_integer() and given in (None, f) for f, given in zip(factors, scales)):
        return _enlarged(x, dim, meta, 0, lambda block, own_sizes: op(block, own_sizes, *scales))
    like = (
        min(x.shape[1], 4),
        x.stride(1) == 1,
        accumulator(x.dtype) if x.is_floating_point() else torch.float32,
    )
    sources = _nearest_sources(op, shape, tuple(sizes), scales, *like, x.device)
    own = sources[dim - 2]
    plan = Windows(x, dim, meta.shape, lambda start, stop: (own[start], own[stop - 1] + 1))
    rows = plan.block()
    for at, picked in enumerate(() if plan.is_idle else sources, 2):
        picked = [row - plan.halos.span[0] for row in own[plan.start : plan.stop]] if at == dim else picked
        rows = rows.index_select(at, torch.tensor(picked).to(x.device))
    return plan.result(None if plan.is_idle else rows, plan.start, meta)


@lru_cache(maxsize=256)
def _nearest_sources(
    op: Op,
    shape: Sequence[int],
    sizes: Sequence[int],
    scales: Sequence[Any],
    channels: int,
    is_channels_last: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> list[list[int]]:
    """Along each axis, where each of the result's elements comes from.

    Only a power of two is exact. For other factors torch has several kernels that round differently, and
    picks one by the sizes, the strides and the dtype. So this asks it with a tensor that is alike in those.
    """
    probe = torch.empty(1, *shape, channels, dtype=dtype, device=device).movedim(-1, 1)
    probe, found = probe if is_channels_last else probe.contiguous(), []
    for axis, size in enumerate(shape):
        probe.movedim(axis + 2, -1).copy_(torch.arange(size, dtype=dtype, device=device))
        found.append(op(probe, sizes, *scales).movedim(axis + 2, -1)[(0,) * (len(shape) + 1)].long().tolist())
    return found


def _enlarged(
    x: Tensor, dim: int, meta: ResultMeta, margin: int, resample: Callable[[Tensor, list[int]], Tensor]
) -> Tensor:
    """By a whole factor, for which the weights repeat with every row. They reach `margin` rows further."""
    factor = meta.shape[dim] // (size := x.shape[dim])

    def needs(start: int, stop: int) -> Span:
        return max(start // factor - margin, 0), min((stop - 1) // factor + 1 + margin, size)

    plan = Windows(x, dim, meta.shape, needs)
    block, (low, high) = plan.block(), plan.halos.span
    own_sizes = with_value(meta.shape[2:], dim - 2, x.ndim - 2, (high - low) * factor)
    return plan.result(None if plan.is_idle else resample(block, own_sizes), low * factor, meta)


def _interpolation(ops: str, margin: int) -> None:
    @decomposes_with_op(ops)
    def interpolate(
        op: Op, x: Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None
    ) -> Any:
        dim = cut_in_space(x, len(sizes))
        if dim is None or align_corners or (meta := results_of(op, (x, sizes, False, *scales))) is None:
            return NotImplemented
        factor, rest = divmod(sizes[dim - 2], x.shape[dim])
        if rest or scales[dim - 2] not in (None, factor):
            return NotImplemented
        return _enlarged(x, dim, meta, margin, lambda block, own_sizes: op(block, own_sizes, False, *scales))


_interpolation("upsample_linear1d.default upsample_bilinear2d.default upsample_trilinear3d.default", 1)
_interpolation("upsample_bicubic2d.default", 2)


@decomposes_with_op("pixel_shuffle pixel_unshuffle")
def shuffle(op: Op, x: Tensor, factor: int) -> Any:
    dim = cut_in_space(x, 2)
    if dim is None or is_cut(x, [x.ndim - 3]) or (meta := results_of(op, (x, factor))) is None:
        return NotImplemented
    size, new = x.shape[dim], meta.shape[dim]
    plan = Windows(x, dim, meta.shape, lambda start, stop: (start * size // new, -(-stop * size // new)))
    block = plan.block()
    return plan.result(None if plan.is_idle else op(block, factor), plan.halos.span[0] * new // size, meta)


@decomposes_with_op(
    " ".join(["constant_pad_nd", *(f"reflection_pad{n}d replication_pad{n}d" for n in (1, 2, 3))])
)
def pad(op: Op, x: Tensor, widths: Sequence[int], *value: Any) -> Any:
    """The first and the last piece grow, and nothing is sent."""
    while "constant" in op.name() and widths and not any(widths[-2:]):
        widths = widths[:-2]
    dim = cut_in_space(x, len(widths) // 2)
    if dim is None or min(widths) < 0 or (meta := results_of(op, (x, widths, *value))) is None:
        return NotImplemented
    source, at = sharding_of(x), 2 * (x.ndim - 1 - dim)
    layout, (before, after) = source.layout, widths[at : at + 2]
    extents = list(layout.cuts[dim])
    first, *_, last = [index for index, extent in enumerate(extents) if extent] * 2
    if "reflection" in op.name() and (extents[first] <= before or extents[last] <= after):
        return NotImplemented
    extents[first] += before
    extents[last] += after
    target = Sharding(
        Layout.of(layout.placement, layout.sbp, meta.shape, layout.cuts | {dim: tuple(extents)})
    )
    piece, coordinate, own = piece_in(x, source), layout.placement.coordinate(world.rank()), None
    if coordinate is not None and piece.numel():
        index = layout.piece_index(dim, coordinate)
        own = op(
            piece,
            [*widths[:at], before * (index == first), after * (index == last), *widths[at + 2 :]],
            *value,
        )
    return assembled(own, target, meta.dtype, meta.stride)

"""Group norm of an input that is split in space: the pieces' moments are joined, in one small collective."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from globalmode.comm import world
from globalmode.engine.decompositions.helpers import accumulator, assembled, sharding_of, summed
from globalmode.engine.decompositions.reductions import joined_moments
from globalmode.engine.decompositions.windows import cut_in_space, results_of, whole_on
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.engine.propagation.results import ResultMeta
from globalmode.layouts import Layout
from globalmode.sbp import Sbp, broadcast, split
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding

aten = torch.ops.aten


def _cut(x: Tensor) -> int | None:
    return cut_in_space(x, x.ndim - 2, mixes_channels=True) if x.is_floating_point() else None


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """From [samples, groups, channels of a group] to what broadcasts against `x`."""
    return values.reshape(len(x), -1, *[1] * (x.ndim - 2))


def _as(value: Tensor, meta: ResultMeta) -> Tensor:
    value = value.to(meta.dtype)
    if value.stride() == meta.stride:
        return value
    return value.new_empty_strided(meta.shape, meta.stride).copy_(value)


class _Layouts(NamedTuple):
    """Of the pieces' moments, [samples, pieces, groups, 2], and of the joined ones, [samples, groups]."""

    apart: Sharding
    shared: Sharding
    joined: Sharding
    shares: list[float]
    """Of each piece that has elements."""


@lru_cache(maxsize=256)
def _layouts(source: Layout, dim: int, groups: int) -> _Layouts:
    def layout(shape: Sequence[int], pieces: Sbp) -> Sharding:
        sbp = [pieces if entry.dim == dim else entry for entry in source.sbp]
        extents = source.cuts | {1: tuple(min(extent, 1) for extent in source.cuts[dim])}
        return Sharding(Layout.of(source.placement, sbp, shape, extents))

    shares = [extent / source.shape[dim] for extent in source.cuts[dim] if extent]
    shape = source.shape[0], len(shares), groups, 2
    return _Layouts(
        layout(shape, split(1)), layout(shape, broadcast), layout((shape[0], groups), broadcast), shares
    )


def _for_kernel(piece: Tensor) -> Tensor:
    """Only the CPU's kernel takes channels last, which it tells by the strides."""
    is_last = piece.ndim > 3 and piece.movedim(1, -1).is_contiguous() and 1 not in piece.shape[1:]
    return piece if is_last and piece.is_cpu and piece.ndim < 6 else piece.contiguous()


@decomposes("native_group_norm")
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    """Each piece is normalised by its own moments, and then corrected. The variances include `eps`.

    This works on pieces throughout: as global ops, its many small steps take longer than the large ones.
    """
    dim, op = _cut(x), aten.native_group_norm.default
    if dim is None or (metas := results_of(op, (x, weight, bias, *settings))) is None:
        return NotImplemented
    kinds = {t.dtype for t in (weight, bias) if t is not None}
    if not (kinds <= {x.dtype} or (x.is_cpu and kinds == {accumulator(x.dtype)})):
        return NotImplemented  # for torch's error
    (groups, eps), wide, source = settings[3:], accumulator(x.dtype), sharding_of(x)
    layouts, piece = _layouts(source.layout, dim, groups), piece_in(x, source)
    gain, offset = (None if t is None else whole_on(t, source).reshape(groups, -1) for t in (weight, bias))
    output = mean = rstd = None
    if piece.numel():
        own_eps = max(eps, 1e-12)  # One piece may be constant, although the whole is not.
        sizes = *piece.shape[:2], piece[0, 0].numel()
        output, own_mean, own_rstd = op(_for_kernel(piece.to(wide)), None, None, *sizes, groups, own_eps)
        own = torch.stack([own_rstd.pow(-2).add_(eps - own_eps), own_mean], -1).unsqueeze(1)
    else:
        own = piece.new_empty(layouts.apart.layout.piece_shape(world.rank()), dtype=wide)
    if (everyone := reshard(own, layouts.apart, layouts.shared)).numel():
        shares = own.new_tensor(layouts.shares)[:, None]
        variance, mean = joined_moments(everyone[..., 0], everyone[..., 1], shares, [1])
        mean, rstd = mean.squeeze(1), variance.rsqrt_().squeeze(1)
    if output is not None and mean is not None and rstd is not None:
        scale, shift = (rstd / own_rstd).unsqueeze(2), ((own_mean - mean) * rstd).unsqueeze(2)
        if gain is not None:
            scale, shift = scale * gain, shift * gain
        shift = shift if offset is None else shift + offset
        to_space = (..., *[None] * (x.ndim - 2))
        output.unflatten(1, (groups, -1)).mul_(scale[to_space]).add_(shift[to_space])
    return tuple(
        assembled(None if value is None else value.to(meta.dtype), sharding, meta.dtype, meta.stride)
        for value, sharding, meta in zip(
            (output, mean, rstd), (source, layouts.joined, layouts.joined), metas
        )
    )


@decomposes("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any
) -> Any:
    op = aten.native_group_norm_backward.default
    if _cut(x) is None or (metas := results_of(op, (grad, x, mean, rstd, weight, *rest))) is None:
        return NotImplemented
    (samples, channels, places, groups, mask), wide = rest, accumulator(x.dtype)
    mean, rstd = (value.to(wide).unsqueeze(2).expand(-1, -1, channels // groups) for value in (mean, rstd))
    normalised, grad = (x - _per_channel(mean, x)) * _per_channel(rstd, x), grad.to(wide)
    space = list(range(2, x.ndim))
    sums = summed(torch.stack([(grad * normalised).sum(space), grad.sum(space)]))
    results = [None, *sums.sum(1)]
    if mask[0]:
        gain = torch.ones_like(rstd) if weight is None else weight.to(wide).reshape(groups, -1)
        slope, offset = (sums.reshape(2, samples, groups, -1) * gain).mean(3, True) * rstd / places
        through = torch.addcmul(_per_channel(offset, x), normalised, _per_channel(slope, x))
        results[0] = grad * _per_channel(gain * rstd, x) - through
    return tuple(
        _as(v.clone(), meta) if v is not None and is_wanted else None
        for v, meta, is_wanted in zip(results, metas, mask)
    )

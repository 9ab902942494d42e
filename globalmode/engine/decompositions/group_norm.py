"""Group norm of an input that is split in space: the pieces' moments are joined, in one small collective."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.engine.decompositions.helpers import accumulator, summed
from globalmode.engine.decompositions.reductions import moments
from globalmode.engine.decompositions.windows import cut_in_space, results_of
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.engine.propagation.results import ResultMeta

aten = torch.ops.aten


def _is_ours(x: Tensor) -> bool:
    return cut_in_space(x, x.ndim - 2, mixes_channels=True) is not None and x.is_floating_point()


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """From [samples, groups, channels of a group] to what broadcasts against `x`."""
    return values.reshape(len(x), -1, *[1] * (x.ndim - 2))


def _as(value: Tensor, meta: ResultMeta) -> Tensor:
    value = value.to(meta.dtype)
    if value.stride() == meta.stride:
        return value
    return value.new_empty_strided(meta.shape, meta.stride).copy_(value)


@decomposes("native_group_norm")
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    if (
        not _is_ours(x)
        or (metas := results_of(aten.native_group_norm.default, (x, weight, bias, *settings))) is None
    ):
        return NotImplemented
    (groups, eps), wide = settings[3:], accumulator(x.dtype)
    grouped = x.unflatten(1, (groups, -1))
    dims = list(range(2, grouped.ndim))

    def of_piece(piece: Tensor) -> Sequence[Tensor]:  # Two passes are several times quicker than `var_mean`.
        mean = piece.mean(dims, True, dtype=wide)
        return torch.linalg.vector_norm(piece - mean, 2, dims, True).square() / piece[0, 0].numel(), mean

    variance, mean = (value.reshape(len(x), groups, 1) for value in moments(grouped, dims, of_piece))
    rstd = (variance + eps).rsqrt()
    scale = rstd.expand(-1, -1, grouped.shape[2]) if weight is None else rstd * weight.reshape(groups, -1)
    shift = -mean * scale if bias is None else bias.reshape(groups, -1) - mean * scale
    output = torch.addcmul(_per_channel(shift, x), x, _per_channel(scale, x))
    return _as(output, metas[0]), *(v.squeeze(2).to(metas[1].dtype, copy=True) for v in (mean, rstd))


@decomposes("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any
) -> Any:
    op = aten.native_group_norm_backward.default
    if not _is_ours(x) or (metas := results_of(op, (grad, x, mean, rstd, weight, *rest))) is None:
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

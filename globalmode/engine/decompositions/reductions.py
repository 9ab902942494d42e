"""Reductions along a split dimension: each rank reduces its piece, and only those results travel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.engine.decompositions.helpers import accumulator, is_cut, sharding_of, summaries, summed
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.rules.reductions import Dim, reduced_dims

aten = torch.ops.aten


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _cut_dims(x: Tensor, dim: Dim) -> list[int]:
    """The reduced dimensions if one of them is split, and otherwise none. Bad ones are left to torch."""
    given = [dim] if isinstance(dim, int) else dim or []
    dims = reduced_dims(x.ndim, dim)
    is_valid = all(-x.ndim <= at < x.ndim for at in given) and len(set(dims)) == len(dims)
    return dims if is_valid and is_cut(x, dims) else []


def _twice(x: Tensor, dims: Sequence[int], keepdim: bool, reduce: Callable[..., Tensor]) -> Tensor:
    """A reduction that gives the same whether or not it has been applied to pieces first."""
    (per_piece,) = summaries(x, dims, lambda piece: [reduce(piece, dims, True)])
    return reduce(per_piece, dims, keepdim)


def _repeatable(ops: str, reduce: Callable[..., Tensor]) -> None:
    @decomposes(ops)
    def decomposition(x: Tensor, dim: Dim = None, keepdim: bool = False) -> Any:
        # To `any` and `all`, an empty list means no dimension.
        dims = [] if dim == [] and reduce in (torch.any, torch.all) else _cut_dims(x, dim)
        return _twice(x, dims, keepdim, reduce) if dims else NotImplemented


_repeatable("amax max.default", torch.amax)
_repeatable("amin min.default", torch.amin)
_repeatable("any.default any.dim any.dims", torch.any)
_repeatable("all.default all.dim all.dims", torch.all)


@decomposes("aminmax")
def aminmax(x: Tensor, *, dim: int | None, keepdim: bool) -> Any:
    if not (dims := _cut_dims(x, dim)):
        return NotImplemented
    lows, highs = summaries(x, dims, lambda piece: [piece.amin(dims, True), piece.amax(dims, True)])
    return lows.amin(dims, keepdim), highs.amax(dims, keepdim)


def _first_extreme(x: Tensor, dims: Sequence[int], keepdim: bool, reduce: Callable[..., Tensor]) -> Any:
    """The extreme and its first position. A NaN beats every number, as in torch."""
    extreme = reduce(x, dims, True)
    positions, step = torch.zeros_like(x, dtype=torch.int64), 1
    for dim in reversed(dims):
        along = torch.arange(x.shape[dim], device=x.device) * step
        positions += along.view(-1, *[1] * (x.ndim - dim - 1))
        step *= x.shape[dim]
    first = positions.masked_fill_((x != extreme) & (x == x), step).amin(list(dims), keepdim)
    return extreme if keepdim else extreme.squeeze(list(dims)).clone(), first


def _located(with_values: str, alone: str, reduce: Callable[..., Tensor]) -> None:
    @decomposes(with_values)
    def values_and_positions(x: Tensor, dim: int | None, keepdim: bool) -> Any:
        dims = _cut_dims(x, dim)
        return _first_extreme(x, dims, keepdim, reduce) if dims else NotImplemented

    @decomposes(alone)
    def positions(x: Tensor, dim: int | None, keepdim: bool) -> Any:
        dims = _cut_dims(x, dim)
        return (
            _first_extreme(x, dims, keepdim, reduce)[1] if dims and x.dtype != torch.bool else NotImplemented
        )


_located("max.dim", "argmax", torch.amax)
_located("min.dim", "argmin", torch.amin)


@decomposes("mean.default mean.dim")
def mean(x: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: torch.dtype | None) -> Any:
    dims, dtype = _cut_dims(x, dim), dtype or x.dtype
    if not dims or not _is_inexact(dtype):
        return NotImplemented
    # Dividing after the sum keeps the mean of ones at exactly 1.
    total = summed(x.sum(dims, keepdim, dtype=accumulator(dtype)))
    return (total / math.prod(x.shape[at] for at in dims)).to(dtype)


@decomposes("prod.default prod.dim_int")
def product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None) -> Any:
    if not (dims := _cut_dims(x, dim)):
        return NotImplemented
    dtype = dtype or (x.dtype if _is_inexact(x.dtype) else torch.int64)

    def reduce(values: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
        for at in reversed(dims):
            values = values.prod(at, keepdim, dtype=accumulator(dtype))
        return values

    return _twice(x.to(dtype), dims, keepdim, reduce).to(dtype)


@decomposes("logsumexp.default")
def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool) -> Any:
    dims = _cut_dims(x, dim)
    if not dims or not dim or not x.is_floating_point():
        return NotImplemented
    return _twice(x.to(accumulator(x.dtype)), dims, keepdim, torch.logsumexp).to(x.dtype)


@decomposes("linalg_vector_norm norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def norm(
    x: Tensor,
    order: float | None,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    dims, dtype, order = _cut_dims(x, dim), dtype or x.dtype, 2 if order is None else order
    is_valid = _is_inexact(x.dtype) and dtype.is_complex == x.is_complex()
    if not dims or not is_valid or torch.promote_types(x.dtype, dtype) != dtype:
        return NotImplemented
    vector_norm = aten.linalg_vector_norm.default
    (per_piece,) = summaries(
        x, dims, lambda piece: [vector_norm(piece, order, dims, True, dtype=accumulator(dtype))]
    )
    # The 0-norm is a count, and counts add.
    return vector_norm(per_piece, order or 1, dims, keepdim).to(dtype.to_real())


@decomposes("dist")
def distance(x: Tensor, other: Tensor, order: float) -> Any:
    return aten.norm.Scalar(x - other, order)


def moments(
    x: Tensor, dims: Sequence[int], of_piece: Callable[[Tensor], Sequence[Tensor]]
) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean along `dims`, which they keep, given a way to find a piece's."""
    variances, means = summaries(x, dims, of_piece)
    shares = torch.ones((), dtype=means.dtype, device=means.device)
    for dim, extents in sharding_of(x).layout.cuts.items():
        if dim in dims:
            along = shares.new_tensor([extent / x.shape[dim] for extent in extents if extent])
            shares = shares * along.view(-1, *[1] * (x.ndim - dim - 1))
    return joined_moments(variances, means, shares, dims)


def joined_moments(
    variances: Tensor, means: Tensor, shares: Tensor, dims: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The variance and the mean of the whole, from those of the pieces, which lie along `dims`."""
    # Measured from one piece's mean, equal values have exactly that mean and no variance.
    origin = means.amax(list(dims), True).nan_to_num(0, 0, 0)
    overall = origin + ((means - origin) * shares).sum(list(dims), True)
    return ((variances + (means - overall).square()) * shares).sum(list(dims), True), overall


def _spread(ops: str, *, root: bool, with_mean: bool) -> None:
    @decomposes(ops)
    def decomposition(x: Tensor, dim: Dim, *, correction: float | None, keepdim: bool) -> Any:
        dims = _cut_dims(x, dim)
        count = math.prod(x.shape[at] for at in dims)
        freedom = count - (1 if correction is None else correction)
        if not dims or not x.is_floating_point() or freedom <= 0:
            return NotImplemented
        # In double precision, as torch's CPU kernel: the pieces' means may be large beside their differences.
        wide = torch.float64 if x.device.type == "cpu" else accumulator(x.dtype)
        variance, average = moments(
            x, dims, lambda piece: torch.var_mean(piece.to(wide), dims, correction=0, keepdim=True)
        )
        variance = variance * (count / freedom)
        results = [variance.sqrt() if root else variance, average]
        results = [(value if keepdim else value.squeeze(dims)).to(x.dtype, copy=True) for value in results]
        return tuple(results) if with_mean else results[0]


_spread("var.correction", root=False, with_mean=False)
_spread("std.correction", root=True, with_mean=False)
_spread("var_mean.correction", root=False, with_mean=True)
_spread("std_mean.correction", root=True, with_mean=True)


def _softmax(ops: str, *, log: bool) -> None:
    @decomposes(ops)
    def forward(x: Tensor, dim: int, half_to_float: bool) -> Any:
        if not _cut_dims(x, dim) or not x.is_floating_point():
            return NotImplemented
        wide = x.to(accumulator(x.dtype)).contiguous()
        shifted = wide - wide.amax(dim, True)
        powers = shifted.exp()
        total = summed(powers.sum(dim, True))
        result = shifted - total.log() if log else powers / total
        return result if half_to_float else result.to(x.dtype)

    @decomposes(f"{ops}_backward_data")
    def backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
        if not _cut_dims(output, dim):
            return NotImplemented
        grad, output = (value.to(accumulator(value.dtype)) for value in (grad, output))
        if log:
            return (grad - output.exp() * summed(grad.sum(dim, True))).to(dtype)
        return (output * (grad - summed((grad * output).sum(dim, True)))).to(dtype)


_softmax("_softmax", log=False)
_softmax("_log_softmax", log=True)

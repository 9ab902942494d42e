"""Reductions, softmax and scans. Only sums can run on a split of the dimension that they go along."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.rules.factors import aligned, keeps_sums, names, wrap_dim
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for

Dim = int | Sequence[int] | None


def reduced_dims(ndim: int, dim: Dim) -> list[int]:
    """The dimensions that a reduction's `dim` argument means; None and [] mean all.

    >>> reduced_dims(3, -1), reduced_dims(2, []), reduced_dims(0, 0)
    ([2], [0, 1], [])
    """
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return sorted(wrap_dim(at, ndim) for at in dims) if ndim else []


def reduction(
    x: Tensor, dim: Dim, keepdim: bool, *, results: int = 1, sums: bool = False, linear: bool = False
) -> Rule:
    gone = reduced_dims(x.ndim, dim)
    dims = names(x.ndim, unsplit=[] if sums else gone)
    result = [UNSPLIT if at in gone else name for at, name in enumerate(dims) if keepdim or at not in gone]
    summed = [dims[at] for at in gone] if sums else []
    return Rule(([dims], [result] * results), sums=summed, linear=[[0]] if linear else [])


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)


@rule_for("sum.default sum.dim_IntList")
def total(x: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    linear = keeps_sums(x.dtype, _accumulator(x, dtype))
    return reduction(x, dim, keepdim, sums=dtype != torch.bool, linear=linear)


@rule_for("nansum count_nonzero")
def filtered_total(x: Tensor, dim: Dim, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    return reduction(x, dim, keepdim, sums=dtype != torch.bool)


@rule_for("mean.default mean.dim")
def mean(x: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    return reduction(x, dim, keepdim, linear=keeps_sums(x.dtype, dtype or x.dtype))


@rule_for(
    "all.default all.dim any.default any.dim amax amin argmax argmin logsumexp.default max.default",
    "min.default prod.default prod.dim_int std.correction var.correction _is_all_true _is_any_true",
)
def one_result(x: Tensor, dim: Dim = None, /, keepdim: bool = False, **_: Any) -> Rule:
    return reduction(x, dim, keepdim)


@rule_for("all.dims any.dims")
def truth(x: Tensor, dim: Sequence[int] | None, keepdim: bool) -> Rule:
    # Here alone, an empty list means no dimension.
    return reduction(x, dim, keepdim) if dim is None or dim else aligned(x, unsplit=[])


@rule_for(
    "aminmax max.dim min.dim median.dim nanmedian.dim mode.default std_mean.correction var_mean.correction"
)
def two_results(x: Tensor, dim: Dim = None, keepdim: bool = False, **_: Any) -> Rule:
    return reduction(x, dim, keepdim, results=2)


@rule_for("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def norm(x: Tensor, order: float | None, dim: Dim, keepdim: bool, **_: Any) -> Rule:
    return reduction(x, dim, keepdim)


@rule_for("_softmax _log_softmax _safe_softmax cumprod.default cumprod_.default logcumsumexp.default")
def along(x: Tensor, dim: int, *_: Any, **__: Any) -> Rule:
    return aligned(x, unsplit=[dim])


@rule_for("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(grad: Tensor, output: Tensor, dim: int, *_: Any) -> Rule:
    return aligned(grad, output, unsplit=[dim])


@rule_for("cumsum.default cumsum_.default")
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Rule:
    return aligned(x, unsplit=[dim], linear=keeps_sums(x.dtype, _accumulator(x, dtype)))


@rule_for("cummax.default cummin.default")
def running_extreme(x: Tensor, dim: int) -> Rule:
    return aligned(x, unsplit=[dim], results=2)


@rule_for("renorm renorm_")
def renorm(x: Tensor, order: float, dim: int, limit: float) -> Rule:
    return aligned(x, unsplit=set(range(x.ndim)) - {wrap_dim(dim, x.ndim)})

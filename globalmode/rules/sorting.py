"""Sorting, top-k and searching."""

from typing import Any

from torch import Tensor

from globalmode.rules.factors import aligned, names, tensors, whole
from globalmode.rules.reductions import reduction
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import declare, rule_for


@rule_for("sort.default sort.stable")
def sort(x: Tensor, dim: int = -1, *_: Any, **__: Any) -> Rule:
    return aligned(x, unsplit=[dim], results=2)


@rule_for("topk")
def topk(x: Tensor, k: int, dim: int, *_: Any) -> Rule:
    return aligned(x, unsplit=[dim], results=2)


@rule_for("kthvalue.default")
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> Rule:
    return reduction(x, dim, keepdim, results=2)


@rule_for("searchsorted.Tensor")
def searchsorted(sequence: Tensor, x: Tensor, *, sorter: Tensor | None = None, **_: Any) -> Rule:
    dims = names(x.ndim)
    rows = [*dims[: sequence.ndim - 1], UNSPLIT]
    return Rule(([rows, dims, *(rows for _ in tensors(sorter))], [dims]))


@rule_for("bucketize.Tensor isin.Tensor_Tensor")
def look_up(x: Tensor, table: Tensor, *, assume_unique: bool = False, **_: Any) -> Rule:
    # Where the promise of uniqueness is broken, an element's answer depends on the others.
    dims = whole(x) if assume_unique else names(x.ndim)
    return Rule(([dims, whole(table)], [dims]))


declare("isin.Tensor_Scalar", "... -> ...")

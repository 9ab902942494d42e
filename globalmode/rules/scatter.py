"""Writing by index. The indexed dimension is never split.

Overwriting and adding keep a partial input with a partial source partial. A scalar value never does:
every rank would write it.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import broadcast_to, keeps_sums, names, tensors, whole
from globalmode.rules.indexing import Subscript, is_mask, matched
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for


def _linear(x: Tensor, source: Any, position: int, reduce: str | None = None) -> list[list[int]]:
    exact = isinstance(source, Tensor) and keeps_sums(source.dtype, x.dtype)
    return [[0, position]] if exact and reduce in (None, "add", "sum") else []


@rule_for(
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default scatter_reduce.two",
    "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce scatter_add_ scatter_reduce_.two",
)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None, **_: Any) -> Rule:
    inputs = matched(dim, x, index, *tensors(source))
    return Rule((inputs, [inputs[0]]), linear=_linear(x, source, 2, reduce))


@rule_for("index_add.default index_add_ index_copy.default index_copy_.default index_reduce index_reduce_")
def index_add(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: Any = None, **options: Any
) -> Rule | None:
    if reduce == "prod" and x.element_size() == 2:
        return None  # the CPU's kernel fails on slices of one half-precision element, as pieces may have
    dims, source_dims = matched(dim, x, source)
    linear = _linear(x, source, 2, reduce) if 0 < abs(options.get("alpha", 1)) < float("inf") else []
    return Rule(([dims, whole(index), source_dims], [dims]), linear=linear)


@rule_for("index_fill.int_Scalar index_fill.int_Tensor index_fill_.int_Scalar index_fill_.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Rule:
    dims = names(x.ndim, unsplit=[dim])
    return Rule(([dims, *map(whole, tensors(index, value))], [dims]))


@rule_for("index_put.default index_put_.default _index_put_impl_ _unsafe_index_put.default")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Any) -> Rule:
    given = tensors(indices)
    linear = _linear(x, values, len(given) + 1) if values.ndim else []
    if len(given) == 1 and is_mask(given[0]) and values.numel() == 1:
        # One value for all of a mask needs no positions, so the mask may be cut along with x.
        start = next(at for at, index in enumerate(indices) if index is not None)
        dims = names(x.ndim)
        return Rule(([dims, dims[start : start + given[0].ndim], whole(values)], [dims]), linear=linear)
    subscript = Subscript.of(x, indices, split_picks=False)
    source = broadcast_to(values, [UNSPLIT] * values.ndim + subscript.result)
    return Rule(([subscript.source, *map(whole, given), source], [subscript.source]), linear=linear)

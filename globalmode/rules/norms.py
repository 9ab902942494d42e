"""Normalisation layers. Batch norm in training needs the whole batch's statistics, which no rule gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import factors, names, only, tensors, wanted, whole
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for


def _rows(x: Tensor, normalized_shape: Sequence[int]) -> list[str]:
    return names(x.ndim, unsplit=range(-len(normalized_shape), 0))


@rule_for("native_layer_norm")
def layer_norm(x: Tensor, shape: Sequence[int], *rest: Any) -> Rule:
    rows = _rows(x, shape)
    return Rule(([rows, *map(whole, tensors(*rest))], [rows] * 3))


@rule_for("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor, *rest: Any
) -> Rule:
    rows, features = _rows(x, shape), [UNSPLIT] * len(shape)
    inputs = [rows] * 4 + [features] * len(tensors(*rest))
    return Rule((inputs, wanted([rows, features, features], rest[-1])), sums=factors(rows))


@rule_for("_fused_rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Rule:
    rows = _rows(x, shape)
    return Rule(([rows, *map(whole, tensors(weight))], [rows] * 2))


@rule_for("_fused_rms_norm_backward")
def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, mask: Sequence[bool]
) -> Rule:
    rows, features = _rows(x, shape), [UNSPLIT] * len(shape)
    inputs = [rows] * 3 + [features] * len(tensors(weight))
    return Rule((inputs, wanted([rows, features], mask)), sums=factors(rows))


def _sample_count(sizes: Mapping[str, int]) -> dict[str, int]:
    return {"N": sizes["n"]} if "n" in sizes else {}


@rule_for("native_group_norm")
def group_norm(x: Tensor, *rest: Any) -> Rule:
    samples = only(x.ndim, 0, "n")
    return Rule(([samples, *map(whole, tensors(*rest))], [samples, "n_", "n_"]), resize=_sample_count)


@rule_for("native_group_norm_backward")
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, *rest: Any) -> Rule:
    samples = only(x.ndim, 0, "n")
    inputs = [samples, samples, "n_", "n_", *map(whole, tensors(*rest))]
    return Rule((inputs, wanted([samples, "_", "_"], rest[-1])), sums="n", resize=_sample_count)


def _fixed_statistics(x: Tensor, vectors: Sequence[Any], results: int) -> Rule:
    """The results after the first are placeholders, which backward does not read."""
    dims = names(x.ndim, unsplit=[1])
    return Rule(([dims, *map(whole, tensors(*vectors))], [dims, *[[UNSPLIT]] * (results - 1)]))


@rule_for("native_batch_norm _native_batch_norm_legit.default")
def batch_norm(x: Tensor, *rest: Any) -> Rule | None:
    weight, bias, running_mean, running_var, training = rest[:5]
    if not training:
        return _fixed_statistics(x, rest, 3)
    # The schema does not say that running statistics are written, so they must not be boxed.
    return None if tensors(running_mean, running_var) else own_statistics(x, weight, bias)


@rule_for("_native_batch_norm_legit.no_stats")
def own_statistics(x: Tensor, *rest: Any) -> Rule:
    """Channels are independent. Instance norm comes this way, with its samples folded into them."""
    channels = only(x.ndim, 1, "c")
    return Rule(([channels, *["c"] * len(tensors(*rest))], [channels, "c", "c"]))


@rule_for("_native_batch_norm_legit_no_training")
def frozen_batch_norm(x: Tensor, *rest: Any) -> Rule:
    return _fixed_statistics(x, rest, 3)


@rule_for("_batch_norm_no_update")
def frozen_batch_norm_with_reserve(x: Tensor, *rest: Any) -> Rule:
    return _fixed_statistics(x, rest, 4)


@rule_for("native_batch_norm_backward")
def batch_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> Rule:
    *vectors, training, _, mask = rest
    dims = only(x.ndim, 1, "d1") if training else names(x.ndim)
    # Outside training, the saved statistics may be empty.
    channels = [dims[1:2] if vector.shape == x.shape[1:2] else whole(vector) for vector in tensors(*vectors)]
    return Rule(([dims, dims, *channels], wanted([dims, dims[1:2], dims[1:2]], mask)), sums=factors(dims))


@rule_for("_weight_norm_interface")
def weight_norm(v: Tensor, g: Tensor, dim: int) -> Rule | None:
    dims = only(v.ndim, dim, "o")
    return Rule(([dims] * 2, [dims] * 2)) if g.ndim == v.ndim else None


@rule_for("_weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Rule | None:
    dims = only(v.ndim, dim, "o")
    return Rule(([dims] * 4, [dims] * 2)) if g.ndim == v.ndim else None

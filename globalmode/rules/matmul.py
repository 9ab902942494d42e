"""Matrix products. `linear`, `matmul` and `einsum` arrive as these."""

from typing import Any

from torch import Tensor

from globalmode.rules.factors import broadcast_to, names, tensors
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import declare, rule_for


def _flops(a: Tensor, b: Tensor) -> int:
    return 2 * a.numel() * (b.shape[-1] if b.ndim > 1 else 1)


def _product(ops: str, pattern: str, *, batch: str | None) -> None:
    @rule_for(ops)
    def product(a: Tensor, b: Tensor, *_: Any) -> Rule:
        return Rule(pattern, sums="k", batch=batch, flops=_flops(a, b))


def _biased_product(ops: str, pattern: str, *, batch: str | None) -> None:
    """The summed dimensions are never split, or every rank would add the bias."""
    plain = Rule(pattern)

    @rule_for(ops)
    def product(bias: Tensor, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Rule:
        inputs = [broadcast_to(bias, plain.outputs[0]), *plain.inputs]
        return Rule((inputs, plain.outputs), batch=batch, flops=_flops(a, b))


_product("mm _int_mm", "m k, k n -> m n", batch="m")
_product("bmm", "b m k, b k n -> b m n", batch="b")
_product("mv", "m k, k -> m", batch="m")
_product("dot vdot", "k, k -> ", batch=None)

_biased_product("addmm addmm_ _addmm_activation", "m _, _ n -> m n", batch="m")
_biased_product("baddbmm.default baddbmm_", "b m _, b _ n -> b m n", batch="b")
_biased_product("addbmm addbmm_", "_ m _, _ _ n -> m n", batch="m")
_biased_product("addmv addmv_", "m _, _ -> m", batch="m")


@rule_for("addr addr_")
def outer(bias: Tensor, a: Tensor, b: Tensor, **_: Any) -> Rule:
    return Rule(([broadcast_to(bias, "mn"), "m", "n"], ["mn"]))


@rule_for("_weight_int8pack_mm")
def int8_weights(x: Tensor, weight: Tensor, scales: Tensor) -> Rule:
    return Rule("m _, n _, n -> m n", batch="m", flops=2 * x.numel() * weight.shape[0])


@rule_for("_scaled_mm")
def scaled(a: Tensor, b: Tensor, scale_a: Tensor, *rest: Any) -> Rule | None:
    """float8 rows with one scale in all or one each; scales by block have layouts of their own."""
    if scale_a.numel() != 1 and scale_a.shape != (a.shape[0], 1):
        return None
    rows = ["m", UNSPLIT] if scale_a.ndim == 2 else [UNSPLIT] * scale_a.ndim
    others = [[UNSPLIT] * operand.ndim for operand in tensors(*rest)]
    return Rule((["m_", "__", rows, *others], ["m_"]), batch="m", flops=_flops(a, b))


@rule_for("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *lists: Any) -> Rule:
    """`bilinear` and its gradients: operands are unsqueezed, multiplied, and summed over some dimensions."""
    *unsqueezed, summed, _ = lists
    dims = names(a.ndim + len(unsqueezed[0]))
    *inputs, result = ([n for at, n in enumerate(dims) if at not in gone] for gone in (*unsqueezed, summed))
    return Rule((inputs, [result]), sums=[dims[at] for at in summed])


declare("_cdist_forward _euclidean_dist", "... p _, ... r _ -> ... p r")


@rule_for("_cdist_backward")
def distances_backward(grad: Tensor, *_: Any) -> Rule | None:
    # With no distances, the result is not broadcast to the batch.
    return Rule("... p r, ... p _, ... r _, ... p r -> ... p _", sums="r") if grad.numel() else None

"""Elementwise ops, copies and casts. Ops that torch tags pointwise get their rule from the table itself."""

import cmath
from typing import Any

import torch
from torch import Tensor

from globalmode.rules.factors import aligned, elementwise, keeps_sums, names, tensors, whole
from globalmode.rules.rule import Rule
from globalmode.rules.table import declare, rule_for


@rule_for(
    "__irshift__ _add_relu _add_relu_ _dirichlet_grad _masked_scale _prelu_kernel _standard_gamma_grad",
    "abs_ complex copysign_ fill fill_ floor_divide floor_divide_ gcd_ gelu_ hardswish hardswish_",
    "heaviside_ lcm_ masked_fill.Tensor masked_fill_ mish_ polar threshold_ xlogy_.Scalar_Other",
    "eq_ ge_ gt_ le_ lt_ ne_",
    "elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward",
    "leaky_relu_backward mish_backward rrelu_with_noise_backward silu_backward softplus_backward",
    "softshrink_backward",
)
def untagged(*args: Any, **kwargs: Any) -> Rule:
    return elementwise(len(tensors(*args, *kwargs.values())))


declare("_prelu_kernel_backward", "..., ..., ... -> ..., ...")
declare("fake_quantize_per_tensor_affine_cachemask", "... -> ..., ...")


@rule_for("clone neg neg_ zero zero_ _conj_physical conj_physical_")
def same_type(x: Tensor, **_: Any) -> Rule:
    return elementwise(1, linear=keeps_sums(x.dtype, x.dtype))


@rule_for("_to_copy")
def cast(x: Tensor, *, dtype: torch.dtype | None = None, layout: Any = None, **_: Any) -> Rule | None:
    if layout not in (None, torch.strided):
        return None
    return elementwise(1, linear=keeps_sums(x.dtype, dtype or x.dtype))


@rule_for("copy.default copy_.default")
def copy(target: Tensor, source: Tensor, *_: Any) -> Rule:
    if not isinstance(source, Tensor):
        return elementwise(1)
    return elementwise(2, linear=keeps_sums(source.dtype, target.dtype))


def _adds_exactly(x: Any, other: Any, alpha: Any, dtype: torch.dtype) -> bool:
    # A number would be added once per rank.
    terms = tensors(x, other)
    return len(terms) == 2 and _is_scale(alpha) and all(keeps_sums(term.dtype, dtype) for term in terms)


@rule_for("add.Tensor sub.Tensor rsub.Tensor")
def add(x: Any, other: Any, *, alpha: Any = 1) -> Rule:
    linear = _adds_exactly(x, other, alpha, torch.result_type(x, other))
    return elementwise(len(tensors(x, other)), linear=linear)


@rule_for("add_.Tensor sub_.Tensor")
def add_in_place(x: Tensor, other: Any, *, alpha: Any = 1) -> Rule:
    return elementwise(len(tensors(x, other)), linear=_adds_exactly(x, other, alpha, x.dtype))


def _is_scale(number: Any) -> bool:
    """Zero and infinity do not distribute over a sum: (2 - 1) * inf is not 2 * inf - inf."""
    return isinstance(number, int | float | complex) and number != 0 and cmath.isfinite(number)


@rule_for("mul.Tensor mul.Scalar mul_.Tensor mul_.Scalar")
def multiply(x: Any, other: Any) -> Rule:
    linear = isinstance(x, Tensor) and _is_scale(other) and keeps_sums(x.dtype, torch.result_type(x, other))
    return elementwise(len(tensors(x, other)), linear=linear)


@rule_for("div.Tensor div.Scalar div_.Tensor div_.Scalar")
def divide(x: Any, other: Any) -> Rule:
    linear = isinstance(x, Tensor) and _is_scale(other) and (x.is_floating_point() or x.is_complex())
    return elementwise(len(tensors(x, other)), linear=linear)


@rule_for("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Rule:
    dims = names(x.ndim)
    # On CUDA the buffer is empty.
    return Rule(([dims, dims, dims if buffer.shape == x.shape else whole(buffer)], [dims]))


@rule_for("glu")
def glu(x: Tensor, dim: int) -> Rule:
    return aligned(x, unsplit=[dim])


@rule_for("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Rule:
    return aligned(grad, x, unsplit=[dim])

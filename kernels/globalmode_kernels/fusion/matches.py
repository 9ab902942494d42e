"""The deferred ops of norms, activations and sums, and the kernel that each run of them can become.

A kernel's own check decides whether the tensors fit. If they do not, the ops run one by one, as written.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from globalmode import GlobalTensor
from globalmode._torch.fusion import is_any_autocast_on, weight_and_bias
from globalmode_kernels.fusion.deferred import Deferred, Frame, Op, StrideKeepingFrame, args_of, value
from globalmode_kernels.ops import biased_residual, cat_gelu, gated_residual, geglu, group_norm_silu
from globalmode_kernels.ops import modulated_layer_norm as layer_norm
from globalmode_kernels.ops.images import is_channels_last, per_channel

_NUMBERS = (int, float)


def autocast_may_widen(x: Tensor) -> bool:
    """Whether a norm of `x` may be float32, as it is under a GPU's autocast. A kernel's would not be."""
    return is_any_autocast_on() and x.dtype != torch.float32 and not x.is_cpu


def _changes_strides(frame: Frame, *operands: Any) -> bool:
    """Whether the frame minds strides, and the ops' result would not be contiguous as a kernel's is."""
    if type(frame) is not StrideKeepingFrame:
        return False
    for x in operands:
        if isinstance(x, Tensor) and not x.is_contiguous():
            strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and stride]
            if strides != sorted(strides, reverse=True):
                return True
    return False


def _activated_norm(frame: Frame, normed: Any) -> Any:
    norm, x = args_of(normed, GROUP_NORM)
    options = int(norm.num_groups), *weight_and_bias(norm), float(norm.eps)
    terms = args_of(x, ADD) or (x, None)
    for biased, embedding in terms, terms[::-1]:
        if type(biased) is Deferred and biased.op is BIAS:
            (y, bias), embedding = biased.args, value(frame, embedding)
            is_usable = embedding is None or getattr(embedding, "dtype", None) == y.dtype
            if is_usable and (result := _norm_and_silu(frame, y, *options, bias, embedding)) is not None:
                return result
    return _norm_and_silu(frame, value(frame, x), *options, None, None)


def _norm_and_silu(frame: Frame, x: Tensor, *options: Any) -> Any:
    if isinstance(x, GlobalTensor) and any(dim > 1 for dim in x.global_layout.cuts):
        return None  # The kernel would gather the picture. Op by op, only its moments travel.
    # The kernel keeps channels last, as torch's own does only on the CPU.
    if autocast_may_widen(x) or (_changes_strides(frame, x) and not (x.is_cpu and is_channels_last(x))):
        return None
    return group_norm_silu.KERNEL.call((x, *options), or_none=True)


def _product(frame: Frame, a: Any, b: Any) -> Any:
    if type(a) is not Deferred or type(b) is not Deferred:
        return None
    half, gelu = (a, b) if a.op is HALF else (b, a)
    if half.op is not HALF or gelu.op is not GELU or gelu.args[1] != "none" or half.args[1] != 0:
        return None
    gate = args_of(gelu.args[0], HALF)
    if not gate or gate[0] is not half.args[0] or gate[1] != 1 or _changes_strides(frame, gate[0]):
        return None
    return geglu.KERNEL.call((gate[0],), or_none=True)


def _quotient(frame: Frame, dividend: Any, divisor: Any) -> Any:
    terms = args_of(dividend, ADD)
    if terms is None or type(divisor) not in _NUMBERS or not divisor:
        return None
    return _biased_sum(frame, terms[0], terms[1], 1 / divisor)


def _biased_sum(frame: Frame, a: Any, b: Any, scale: float) -> Any:
    left, right = args_of(a, BIAS), args_of(b, BIAS)
    if left is None and right is None:
        return None
    (x, bias), (residual, residual_bias) = left or (value(frame, a), None), right or (value(frame, b), None)
    if _changes_strides(frame, x, residual) and not all(
        isinstance(term, Tensor) and is_channels_last(term) for term in (x, residual)
    ):
        return None
    return biased_residual.KERNEL.call((x, residual, bias, residual_bias, scale), or_none=True)


def _sum(frame: Frame, a: Any, b: Any, dtype: torch.dtype | None = None) -> Any:
    """`dtype` is the one to which the sum is about to be cast, if it is."""
    if type(a) is Deferred and a.op is MULTIPLY:
        (left, right), term = a.args, b
    elif type(b) is Deferred and b.op is MULTIPLY:
        (left, right), term = b.args, a
    else:
        return _biased_sum(frame, a, b, 1.0)
    if type(left) is Deferred and left.op is LAYER_NORM:
        return _modulated(frame, left.args, right, term, dtype)
    if type(right) is Deferred and right.op is LAYER_NORM:
        return _modulated(frame, right.args, left, term, dtype)
    return _gated(frame, term, left, right, dtype)


def _modulated(frame: Frame, norm: tuple[Any, ...], scale: Any, shift: Any, dtype: torch.dtype | None) -> Any:
    """Like each kernel, this gives the dtype of `x`, and so declines if the ops as written would not."""
    module, x, plus_one = norm[0], (value if dtype is None else _unwidened)(frame, norm[1]), False
    if type(scale) is Deferred and scale.op is ADD:
        one, rest = scale.args if type(scale.args[0]) in _NUMBERS else scale.args[::-1]
        if type(one) in _NUMBERS and one == 1:
            scale, plus_one = rest, True
    scale, shift = value(frame, scale), value(frame, shift)
    if dtype is None and not autocast_may_widen(x) and type(scale) not in _NUMBERS:
        dtype = scale.dtype if scale.dtype == getattr(shift, "dtype", None) else None
    if x.dtype != dtype or x.ndim != 3 or module.normalized_shape != (x.shape[2],):
        return None
    if _changes_strides(frame, scale, shift):  # a norm's own result is contiguous
        return None
    return layer_norm.KERNEL.call(
        (x, scale, shift, *weight_and_bias(module), module.eps, plus_one), or_none=True
    )


def _gated(frame: Frame, term: Any, a: Any, b: Any, dtype: torch.dtype | None) -> Any:
    read = value if dtype is None else _unwidened
    x, y, gate = read(frame, term), read(frame, a), read(frame, b)
    if type(x) in _NUMBERS or type(y) in _NUMBERS or type(gate) in _NUMBERS:
        return None
    if y.shape != x.shape:
        y, gate = gate, y
    if x.dtype != (dtype or gate.dtype) or _changes_strides(frame, x, y, gate):
        return None
    return gated_residual.KERNEL.call((x, y, gate), or_none=True)


def _unwidened(frame: Frame, x: Any) -> Any:
    """The kernels compute in float32 anyway, so `x.float()` is needless if the result is cast back."""
    return x.args[0] if type(x) is Deferred and x.op is WIDEN else value(frame, x)


def cast_to(frame: Frame, x: Any, dtype: torch.dtype) -> Any:
    """The value of `x`, which the caller will cast to `dtype`. It may be of that dtype already."""
    result = None
    if (terms := args_of(x, ADD)) is not None:
        result = _sum(frame, terms[0], terms[1], dtype)
    elif (norm := args_of(x, LAYER_NORM)) is not None:
        result = _modulated(frame, norm, None, None, dtype)
    if result is None:
        return value(frame, x)
    frame.pop(x, None)
    return result


def _concatenation(frame: Frame, a: Any, b: Any, dim: int) -> Any:
    gelu = args_of(b, GELU)
    if gelu is None or dim not in (2, -1):
        return None
    return cat_gelu.KERNEL.call((value(frame, a), value(frame, gelu[0]), gelu[1]), or_none=True)


def _biased(y: Tensor, bias: Tensor) -> Tensor:
    return y + per_channel(bias.to(y.dtype), y)


def _called(module: nn.Module, x: Tensor) -> Any:
    return module(x)


FRESH = Op(lambda y: y)
"""A linear layer's result, which no other code has seen yet, and so none can write to."""
BIAS = Op(_biased)
"""A convolution's result without its bias. On CUDA, torch too adds that in a pass of its own."""
HALF = Op(lambda x, index: x.chunk(2, -1)[index])
WIDEN = Op(lambda x: x.float())
GROUP_NORM = Op(_called)
LAYER_NORM = Op(_called)
SILU = Op(F.silu, _activated_norm)
GELU = Op(lambda x, approximate: F.gelu(x, approximate=approximate))
ADD = Op(operator.add, _sum)
SUBTRACT = Op(operator.sub)
MULTIPLY = Op(operator.mul, _product)
DIVIDE = Op(operator.truediv, _quotient)
CAT = Op(lambda a, b, dim: torch.cat([a, b], dim), _concatenation)

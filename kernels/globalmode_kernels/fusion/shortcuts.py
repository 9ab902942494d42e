"""Shorter ways to the same results, which win back the host time that deferring takes."""

import inspect
from types import FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Dropout, Linear, Module

from globalmode._torch.fusion import calls_only_forward, weight_and_bias
from globalmode_kernels.fusion.layers import DROPOUT, LINEAR
from globalmode_kernels.fusion.source import by_code

_SIGNATURE = inspect.signature


def shortened(callee: Any) -> Any:
    """What to call, at once, in place of `callee`. A module is entered directly only if it has no hooks."""
    if not isinstance(callee, Module):
        return _signature if callee is _SIGNATURE else callee
    if not calls_only_forward(callee):
        return callee
    cls = type(callee)
    if cls is Linear and cls.forward is LINEAR.forward:
        return MethodType(project, callee)
    if cls is Dropout and cls.forward is DROPOUT.forward and F.dropout is DROPOUT.functional:
        return callee.forward if callee.training else _unchanged
    return callee.forward


def project(layer: Linear, input: Any) -> Any:
    weight, bias = weight_and_bias(layer)
    try:
        # Given a slice of the tokens, torch would copy it too, and then add the bias in a pass of its own.
        if type(input) is Tensor and not input.is_contiguous() and input.ndim == 3 and bias is not None:
            input = input.contiguous() if input.stride(2) == 1 else input
    except RuntimeError:  # sparse and nested tensors have no strides
        pass
    return F.linear(input, weight, bias)


def _unchanged(input: Any) -> Any:
    return input


def _signature(obj: Any, **options: Any) -> inspect.Signature:
    """Diffusers asks for its attention processor's signature at every call, which takes as long as ten ops.

    That of a method without attributes depends on its code, its defaults and its annotations.
    """
    function = obj.__func__ if type(obj) is MethodType and not options else None
    if type(function) is FunctionType and not function.__dict__ and not function.__kwdefaults__:
        defaults, annotations, signature = _first_signature(function)
        if function.__defaults__ is defaults and function.__annotations__ == annotations:
            return signature
    return _SIGNATURE(obj, **options)


@by_code
def _first_signature(function: FunctionType) -> tuple[Any, dict[str, Any], inspect.Signature]:
    return function.__defaults__, dict(function.__annotations__), _SIGNATURE(MethodType(function, object))

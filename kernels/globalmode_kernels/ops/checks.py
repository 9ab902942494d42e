"""Checks of arguments, which run before anything is launched, since a kernel checks nothing."""

from numbers import Integral, Real
from typing import Any

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (int, Integral, torch.SymInt)


def check_floats(op: str, name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}() takes a tensor for {name}, not {type(value).__name__}.")
    if value.dtype not in FLOATS:
        raise TypeError(
            f"{op}() takes float32, float16, bfloat16 or float64, but {name} is {value.dtype}. "
            f"Convert it, as in {name}.float()."
        )
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{op}() takes dense tensors, but {name} is sparse or nested.")


def check_same_device(op: str, name: str, value: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    if value.device != first.device:
        raise ValueError(
            f"{op}() needs its tensors on one device, but {first_name} is on {first.device} and {name} is on "
            f"{value.device}. Move one: {name}.to({first_name}.device)."
        )


def check_alike(op: str, **tensors: torch.Tensor) -> None:
    """All are float tensors of one dtype, device and shape."""
    first_name, first = next(iter(tensors.items()))
    for name, value in tensors.items():
        check_floats(op, name, value)
        if value is first:
            continue
        if value.dtype != first.dtype:
            raise TypeError(
                f"{op}() needs one dtype, but {first_name} is {first.dtype} and {name} is {value.dtype}. "
                f"Convert one: {name}.to({first_name}.dtype)."
            )
        check_same_device(op, name, value, first_name, first)
        if value.shape != first.shape:
            raise ValueError(
                f"{op}() needs one shape, but {first_name} is {list(first.shape)} and {name} is "
                f"{list(value.shape)}."
            )


def check_divides(op: str, name: str, parts: Any, what: str, size: int) -> None:
    if isinstance(parts, bool) or not isinstance(parts, _INTEGERS):
        raise TypeError(f"{op}() takes an integer for {name}, not {parts!r}.")
    if int(parts) < 1 or size % int(parts):
        raise ValueError(
            f"{op}() needs {name} to be a positive divisor of {what}, {size}, but it is {parts}."
        )


def check_host_scalar(op: str, name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) or not isinstance(value, int | float | Real):
        _check_real(op, name, value, "a number or a tensor of one element")
        if value.numel() != 1:
            raise ValueError(
                f"{op}() takes one element for {name}, not a tensor of shape {list(value.shape)}."
            )


def check_host_vector(op: str, name: str, value: Any, length: int) -> None:
    _check_real(op, name, value, "a tensor")
    if value.shape != (length,):
        raise ValueError(f"{op}() takes a row of {length} elements for {name}, not {list(value.shape)}.")


def _check_real(op: str, name: str, value: Any, wanted: str) -> None:
    if not isinstance(value, torch.Tensor) or value.is_complex():
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"{op}() takes {wanted} for {name}, with real values, not {found}.")


def widened(x: torch.Tensor) -> torch.Tensor:
    """References compute as the kernels do: in float32 at least, rounding once at the end."""
    return x if x.dtype == torch.float64 else x.float()

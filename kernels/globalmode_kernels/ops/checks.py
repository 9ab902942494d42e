"""Checks of arguments, which run before anything is launched, since a kernel checks nothing."""

from collections.abc import Sequence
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


def check_same_dtype(op: str, name: str, value: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    if value.dtype != first.dtype:
        raise TypeError(
            f"{op}() needs one dtype, but {first_name} is {first.dtype} and {name} is {value.dtype}. "
            f"Convert one: {name}.to({first_name}.dtype)."
        )


def check_alike(op: str, may_mix: bool = False, **tensors: torch.Tensor) -> None:
    """All are float tensors of one device and shape and, unless they may mix, of one dtype."""
    first_name, first = next(iter(tensors.items()))
    for name, value in tensors.items():
        check_floats(op, name, value)
        if value is first:
            continue
        if not may_mix:
            check_same_dtype(op, name, value, first_name, first)
        check_same_device(op, name, value, first_name, first)
        if value.shape != first.shape:
            raise ValueError(
                f"{op}() needs one shape, but {first_name} is {list(first.shape)} and {name} is "
                f"{list(value.shape)}."
            )


def check_operand(op: str, name: str, value: Any, x: torch.Tensor, *shapes: Sequence[int]) -> None:
    """A weight or the like: None, or on the device of `x`, of its dtype or float32, and of such a shape."""
    if value is None:
        return
    check_floats(op, name, value)
    check_same_device(op, name, value, "x", x)
    if not any(value.shape == tuple(shape) for shape in shapes):
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(
            f"{op}() needs {name} to be {wanted} for x of {list(x.shape)}, not {list(value.shape)}."
        )
    if value.dtype != x.dtype and (value.dtype != torch.float32 or x.dtype == torch.float64):
        raise TypeError(
            f"{op}() got x of {x.dtype} and {name} of {value.dtype}. Convert one: {name}.to(x.dtype)."
        )


def check_tokens(op: str, name: str, x: Any) -> None:
    check_floats(op, name, x)
    if x.ndim != 3:
        raise ValueError(f"{op}() takes [batch, tokens, channels] for {name}, not {list(x.shape)}.")


def check_modulation(op: str, name: str, value: Any, x: torch.Tensor) -> None:
    """A row of channels for each sample, for each token, or for all."""
    batch, tokens, channels = x.shape
    check_operand(op, name, value, x, *((b, t, channels) for t in (1, tokens) for b in (batch, 1)))


def check_flag(op: str, name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{op}() takes True or False for {name}, not {value!r}.")


def check_divides(op: str, name: str, parts: Any, what: str, size: int) -> None:
    if isinstance(parts, bool) or not isinstance(parts, _INTEGERS):
        raise TypeError(f"{op}() takes an integer for {name}, not {parts!r}.")
    if int(parts) < 1 or size % int(parts):
        raise ValueError(
            f"{op}() needs {name} to be a positive divisor of {what}, {size}, but it is {parts}."
        )


def check_number(op: str, name: str, value: Any) -> None:
    """A real number that is at least 0. A tensor of one such element counts."""
    is_element = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    if not is_element and not isinstance(value, (int, float, Real, torch.SymFloat)):
        raise TypeError(f"{op}() takes a number for {name}, not {value!r}.")
    if not value >= 0:
        raise ValueError(f"{op}() needs {name} to be at least 0, but it is {value}.")


def check_eps(op: str, eps: Any) -> None:
    if not isinstance(eps, int | float):
        raise TypeError(f"{op}() takes a number for eps, not {eps!r}.")
    check_number(op, "eps", eps)


def check_readable(op: str, name: str, value: Any, first: torch.Tensor) -> None:
    """A host input has to have values, unless only shapes are being worked out."""
    if isinstance(value, torch.Tensor) and value.is_meta and not first.is_meta:
        raise ValueError(f"{op}() reads {name} on the host, but it is on meta, and has no values.")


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
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{op}() takes dense tensors, but {name} is sparse or nested.")


def are_mixed_by_autocast(*values: Any) -> bool:
    """Whether these are float tensors of several dtypes under autocast, where that is no mistake."""
    if len({getattr(value, "dtype", None) for value in values}) == 1:
        return False
    if not all(isinstance(value, torch.Tensor) and value.dtype in FLOATS for value in values):
        return False
    device_type = values[0].device.type
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def widened(x: torch.Tensor) -> torch.Tensor:
    """References compute as the kernels do: in float32 at least, rounding once at the end."""
    return x if x.dtype == torch.float64 else x.float()

"""Inputs that an op reads on the host."""

import functools
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import torch

from globalmode._torch import DispatchMode
from globalmode.custom_op.derived import Body, tensors_in
from globalmode.errors import GlobalModeError


def to_host(value: Any, name: str, op: str) -> Any:
    """The host input `name` as a CPU tensor. One that is already there is returned as it is."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor):
        if value.is_cpu or value.is_meta:
            return value
        # The copy would break a capture too, but with a message that names nothing.
        if not torch.compiler.is_compiling():
            refuse_capture([value], [name], op)
        return value.cpu()
    if not isinstance(value, Number):
        raise TypeError(f"{op}() takes a tensor or a number for {name}, not {type(value).__name__}.")
    exact = (
        torch.float64
        if isinstance(value, float)
        else torch.complex128
        if isinstance(value, complex)
        else None
    )
    try:
        return torch.tensor(value, dtype=exact, device="cpu")
    except (RuntimeError, ValueError, TypeError):
        raise ValueError(
            f"{op}() got {value!r} for {name}, which no tensor can hold. Pass float({name})."
        ) from None


def promoting_as_numbers(function: Body, positions: Sequence[int]) -> Body:
    """`function`, for calls in which the host inputs at `positions` were made from numbers."""
    if not positions:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _Numbers([torch.func.debug_unwrap(args[at]) for at in positions]):
            return function(*args, **kwargs)

    return call


class _Numbers(DispatchMode):
    """Has some 0-d tensors promote as Python's numbers do.

    A float needs float64 to keep its value. Beside integers and other 0-d tensors, that would make the
    result float64 too.
    """

    supports_higher_order_operators = True

    def __init__(self, numbers: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers = {id(number): number for number in numbers}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self.numbers]
        if len(others) == len(tensors) or not (torch.Tag.pointwise in func.tags or func.is_view):
            return func(*args, **(kwargs or {}))
        if not others:  # what is worked out from numbers alone is a number
            result = func(*args, **(kwargs or {}))
            self.numbers |= {id(t): t for t in tensors_in(result) if t.ndim == 0}
            return result
        widest = max(others, key=lambda t: (t.is_complex(), t.is_floating_point(), t.element_size()))

        def cast(value: Any) -> Any:
            if id(value) not in self.numbers:
                return value
            like = 1j if value.is_complex() else 1.0 if value.is_floating_point() else 1
            dtype = torch.result_type(widest, like)
            return value if torch.result_type(widest, value) == dtype else value.to(dtype)

        return func(*map(cast, args), **(kwargs or {}))


def refuse_capture(arguments: Iterable[Any], names: Iterable[str], op: str) -> None:
    """Raise if a graph is being captured on CUDA, or on the device of one of the arguments."""
    types = {"cuda"} if torch.cuda.is_initialized() else set()
    for value in arguments:
        if isinstance(value, torch.Tensor) and not (value.is_cuda or value.is_cpu):
            types.add(value.device.type)
    for device_type in types:
        is_capturing = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
        if is_capturing is not None and is_capturing():
            raise GlobalModeError(
                f"{op}() reads {' and '.join(names)} on the host, so a CUDA graph would replay today's value "
                f"for ever. Call {op}() outside the capture, between replays."
            )

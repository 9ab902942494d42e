"""Inputs that an op reads on the host."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

import torch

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
    if isinstance(value, Number):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    raise TypeError(f"{op}() takes a tensor or a number for {name}, not {type(value).__name__}.")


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

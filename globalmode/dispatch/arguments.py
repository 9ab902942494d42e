"""Finding, replacing and describing the tensors among an op's arguments."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.errors import LayoutError
from globalmode.layouts import Placement
from globalmode.tensor.base import GlobalTensor

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# These update their running statistics although their schemas do not say so.
_BATCH_NORMS = {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"}


def operands(args: Iterable[Any], kwargs: Kwargs | None = None) -> list[Tensor]:
    """The tensors among the arguments, in order."""
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += operands(value)
    return found


def replaced(value: Any, replace: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """An argument or a result with each tensor in it replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([replaced(item, replace, kind) for item in value])
    return value


def substituted(args: Args, kwargs: Kwargs, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with `tensors` in place of their operands."""
    stream = iter(tensors)

    def take(_: Tensor) -> Any:
        return next(stream)

    new_args = [next(stream) if isinstance(value, Tensor) else replaced(value, take) for value in args]
    return new_args, {name: replaced(value, take) for name, value in kwargs.items()}


def with_defaults(op: Op, args: Args, kwargs: Kwargs) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of the schema: by position, unless it is keyword-only."""
    positional, named = list(args), {}
    for argument in _torch.schema(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named


def overridden(op: Op, args: Args, kwargs: Kwargs, values: Kwargs) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with those named in `values` replaced."""
    new_args, new_kwargs = list(args), dict(kwargs)
    for name, value in values.items():
        position = _positions(op)[name]
        if position < len(args):
            new_args[position] = value
        else:
            new_kwargs[name] = value
    return new_args, new_kwargs


@cache
def _positions(op: Op) -> dict[str, int]:
    return {argument.name: position for position, argument in enumerate(_torch.schema(op).arguments)}


def written(op: Op, args: Args, kwargs: Kwargs) -> list[int]:
    """The positions, among the operands, of the tensors that the op writes to."""
    schema = _torch.schema(op)
    values = dict(zip(_positions(op), args)) | dict(kwargs)
    names = {a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write}
    if schema.name in _BATCH_NORMS and values["training"]:
        names |= {"running_mean", "running_var"}
    flags = [name in names for name, value in values.items() for _ in operands([value])]
    return [position for position, flag in enumerate(flags) if flag]


def number_key(value: Any) -> Any:
    """What a rule may know of an elementwise op's number, which may change at every step."""
    if value == 0 or (type(value) is float and not math.isfinite(value)):
        return repr(value)
    return type(value)


def describe_into(key: list[Any], values: Iterable[Any], tensors: list[Tensor], any_number: bool) -> None:
    """Add to `key` all that a decision about these arguments may rest on, and collect their operands."""
    for value in values:
        kind = type(value)
        if kind is GlobalTensor:
            part = value._part
            key.append(part.form if part.piece is not None else (part.form, part.is_direct))
            tensors.append(value)
        elif kind is int or kind is float:
            key.append(number_key(value) if any_number else value if kind is int else repr(value))
        elif value is None:
            key.append(None)
        elif kind is list and value and type(value[0]) in (int, bool):  # a schema's lists are of one type
            key.append(tuple(value))
        elif kind is list or kind is tuple:
            key.append(len(value))
            describe_into(key, value, tensors, any_number)
        elif isinstance(value, Tensor):
            is_dense = value.layout == torch.strided and not value.is_nested
            key.append((value.shape, value.stride(), value.dtype, value.device) if is_dense else value.layout)
            tensors.append(value)
        elif kind is bool:
            key.append(repr(value))
        else:
            key.append(kind if kind is torch.Generator else value)


def shared_placement(op: Op, tensors: Sequence[Tensor]) -> Placement:
    """The placement of the global operands. Its device type is that of the first."""
    spread = [(position, t) for position, t in enumerate(tensors) if isinstance(t, GlobalTensor)]
    first_position, first = spread[0]
    for position, other in spread[1:]:
        if not other.placement.same_ranks(first.placement):
            names = [
                a.name for a in _torch.schema(op).arguments if str(a.type) in ("Tensor", "Optional[Tensor]")
            ]
            if len(names) != len(tensors):
                names = [f"tensors[{i}]" for i in range(len(tensors))]
            one, two = ("input" if names[i] == "self" else names[i] for i in (first_position, position))
            sbp = "" if other.placement.ndim == first.placement.ndim else f", sbp={one}.sbp"
            raise LayoutError(
                f"{name_of(op)}() needs its operands on the same ranks.\n"
                f"  {one}: {first._part.form}\n"
                f"  {two}: {other._part.form}\n"
                f"Move one: {two}.to_global(placement={one}.placement{sbp})"
            )
    return first.placement


def name_of(op: Op) -> str:
    return _torch.schema(op).name.removeprefix("aten::")

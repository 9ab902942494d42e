"""Finding and replacing the tensors among an op's arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op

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


def name_of(op: Op) -> str:
    return _torch.schema(op).name.removeprefix("aten::")

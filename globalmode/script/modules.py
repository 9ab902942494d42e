"""`forward`: module code that follows its inputs into global mode."""

import dataclasses
import functools
import inspect
import types
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch

import globalmode as gm
from globalmode.mode import block
from globalmode.sbp import broadcast
from globalmode.script import capturing

F = TypeVar("F", bound=Callable[..., Any])

_DEEPEST = 4  # Levels of containers to look through. Arguments may hold cycles.


def forward(method: F) -> F:
    """Run a method in global mode if it is handed global tensors outside any block.

    Source ops then give broadcast tensors on the placement of the first such argument. Inside a block,
    and on plain tensors, the method runs as it is.
    """
    if not inspect.isfunction(method):
        return method
    mode_for = _mode_for

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        mode = mode_for(args, kwargs)
        if mode is None:
            return method(*args, **kwargs)
        with mode:
            return method(*args, **kwargs)

    # TorchScript and FX look names up in the globals of a `forward`, and torch.compile counts its
    # recompilations by code object, so each wrapper gets the method's globals and code of its own.
    code = wrapper.__code__.replace(co_name=method.__name__, co_qualname=method.__qualname__)
    names = getattr(inspect.unwrap(method), "__globals__", method.__globals__)
    own = types.FunctionType(code, names, closure=wrapper.__closure__)
    functools.update_wrapper(own, method)
    vars(own)["__signature__"] = inspect.signature(method)  # `getfullargspec` ignores `__wrapped__`.
    capturing.wrappers.add(own)
    return cast(F, own)


def _mode_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or block.is_in_block():
        return None
    tensor = _first_global((*args[1:], *kwargs.values()), _DEEPEST)
    return None if tensor is None else gm.global_mode(tensor.placement, (broadcast,) * tensor.placement.ndim)


def _first_global(values: Iterable[Any], depth: int) -> "gm.GlobalTensor | None":
    for value in values:
        if isinstance(value, gm.GlobalTensor):
            return value
        if depth and (found := _first_global(_children(value), depth - 1)) is not None:
            return found
    return None


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict | UserDict):
        return value.values()
    if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        return getattr(value, "__dict__", {}).values()
    return ()

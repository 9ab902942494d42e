"""What a function or an item refers to, through closures, globals, attributes and containers."""

import gc
import io
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from globalmode.leader.ops import is_installed
from globalmode.programs.calls import Sites

_ATOMS = frozenset([str, bytes, int, float, complex, bool, type(None)])
_DEAD_ENDS = (torch.Tensor, CodeType, FrameType, io.IOBase, logging.Logger, threading.Thread, Sites)
"""Some of these lead on to everything in the process."""


def reachable(root: object) -> list[Any]:
    """Of installed code, this follows the objects but not the globals."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMS and id(value) not in seen:
            seen[id(value)] = value
            pending += _referents(value)
    return list(seen.values())


def _referents(value: Any) -> list[Any]:
    kind = type(value)  # `isinstance` would run the code of a lazy proxy.
    if kind is FunctionType:
        defaults = [value.__defaults__, value.__kwdefaults__, value.__closure__]
        return [*defaults, *variables_of(value).values()]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if is_users(value) else []
    if issubclass(kind, ModuleType):
        return [held for name, held in vars(value).items() if name[:2] != "__"] if is_users(value) else []
    return [] if issubclass(kind, _DEAD_ENDS) else gc.get_referents(value)


def is_users(value: FunctionType | type | ModuleType) -> bool:
    """Whether it comes from the script or its project, and not from an installed package."""
    if issubclass(type(value), ModuleType):
        return not is_installed(value)  # type: ignore[arg-type]
    name = value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__
    module = sys.modules.get(str(name))
    return module is None or not is_installed(module)


def variables_of(function: Any) -> dict[str, Any]:
    """The globals and closure variables that a function of the user's names."""
    while type(function) in (partial, MethodType):
        function = function.func if type(function) is partial else function.__func__
    if type(function) is not FunctionType or not is_users(function):
        return {}
    names = (name for code in codes_in(function.__code__) for name in code.co_names)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def instances(values: list[Any], kind: Any) -> list[Any]:
    return [value for value in values if issubclass(type(value), kind)]

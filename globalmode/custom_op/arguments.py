"""Checks of what a user passes to `gm.op` and to an op's `register_...` methods."""

import ast
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch

from globalmode.errors import LayoutError

_RESERVED = ("aten", "prim", "prims", "globalmode")


@contextmanager
def naming(op: str) -> Iterator[None]:
    """Put the op's name before a complaint that lacks it."""
    try:
        yield
    except (TypeError, ValueError, NameError, RuntimeError) as error:
        if f"{op}()" in str(error):
            raise
        kind = next(
            k for k in (LayoutError, TypeError, ValueError, NameError, RuntimeError) if isinstance(error, k)
        )
        raise kind(f"{op}(): {error}") from None


def decorated_name(frame: FrameType) -> str:
    """For messages: the name of the function that the `gm.op(...)` in this frame is about to be given."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            if isinstance(node, ast.FunctionDef):
                calls, name = node.decorator_list, node.name
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Call) and node.args:
                calls, name = [node.func], getattr(node.args[0], "id", "gm.op")
            else:
                continue
            if any(call.lineno <= frame.f_lineno <= (call.end_lineno or 0) for call in calls):
                return name
    return "gm.op"


def input_names(argument: str, names: Any) -> tuple[str, ...]:
    given = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} takes the name of an input, or a list of names, not {names!r}.")
    return given


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name={name!r} is not a string. Write 'mylib::myop' or 'myop'.")
    if not re.fullmatch(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*", name, flags=re.ASCII):
        raise ValueError(f"name={name!r} is not an op's name. Write 'mylib::myop' or 'myop'.")
    if name.rpartition("::")[0] in _RESERVED:
        raise ValueError(f"name={name!r} is in a namespace of torch or globalmode. Write 'mylib::myop'.")


def check_body(body: Any) -> None:
    if not callable(body):
        raise TypeError(f"gm.op() takes a function, not {body!r}.")
    is_lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(body) for test in is_lazy):
        raise TypeError("it is a generator or is async, but an op returns its tensors at once.")


def check_callable(what: str, function: Any, /, *args: str, **keywords: Any) -> None:
    """Raise unless `function` can be called with such arguments."""
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {function!r}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # written in C
        return
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        wanted = ", ".join([*args, *(f"{name}=" for name in keywords)])
        raise TypeError(f"{what} will be called with ({wanted}), but takes {signature}: {error}.") from None


def check_device_types(device_types: Any) -> None:
    for name in input_names("device_types", device_types):
        if torch.device(name).type != name:
            raise ValueError(f"{name!r} is a device, not a type of device. Leave out its index.")

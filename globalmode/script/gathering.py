"""Putting whole values in the place of global tensors, however deep in an argument they lie.

Reading a global tensor is collective, so code that runs on one rank must never meet one.
"""

import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

import globalmode as gm
from globalmode import _torch
from globalmode.engine import commands
from globalmode.script import project
from globalmode.tensor.metadata import is_stored

_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_OPAQUE = (type, types.ModuleType, torch.Tensor, np.generic)


class Remote:
    """Stands for an object that only one rank has."""

    _target: Any


@contextmanager
def whole(value: Any) -> Iterator[Any]:
    """`value` with no global tensor or `Remote` in it. Objects are changed in place, and restored."""
    with ExitStack() as undo:
        with _torch.no_torch_function():
            result = _Walk(undo).run(value)
        yield result


class _Walk:
    """What cannot be written to is rebuilt. The rest is queued, so depth is no limit."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._pending: deque[Any] = deque()

    def run(self, value: Any) -> Any:
        result = self._replacement(value)
        while self._pending:
            for old, store in _slots(self._pending.popleft()):
                if (new := self._replacement(old)) is not old:
                    store(new)
                    self._undo.callback(store, old)
        return result

    def _replacement(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._replace(value)
        return self._seen[id(value)][1]

    def _replace(self, value: Any) -> Any:
        kind = type(value)  # Unlike isinstance, this does not wake lazy proxies.
        if issubclass(kind, gm.GlobalTensor):
            # All of a sharded model may not fit the device.
            plain = (
                commands.read(value, commands.Access.SAVED) if is_stored(value) else gm.gather(value.detach())
            )
            if isinstance(value, torch.nn.Parameter):
                return torch.nn.Parameter(plain, value.requires_grad)
            return plain.requires_grad_(value.requires_grad)
        if issubclass(kind, Remote):
            return value._target
        if issubclass(kind, tuple):
            items = [self._replacement(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if kind in (types.MethodType, types.BuiltinMethodType):
            owner = self._replacement(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is partial:
            parts = value.func, value.args, tuple(value.keywords.items())
            function, args, keywords = new = self._replacement(parts)
            return value if new is parts else partial(function, *args, **dict(keywords))
        if not issubclass(kind, _OPAQUE):
            self._pending.append(value)
        return value


def _slots(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Each value that `holder` has, with a way to store another there that runs none of its class's code."""
    kind: Any = type(holder)
    if issubclass(kind, dict):
        items, store = list(dict.items(holder)), dict.__setitem__
        yield from ((old, partial(store, holder, key)) for key, old in items if type(old) not in _ATOMS)
    elif issubclass(kind, list | deque):
        base: Any = list if issubclass(kind, list) else deque
        for index, old in enumerate(list(base.__iter__(holder))):
            if type(old) not in _ATOMS:
                yield old, partial(base.__setitem__, holder, index)
    elif issubclass(kind, np.ndarray) and holder.dtype == object:
        for position, old in np.ndenumerate(holder):
            yield old, partial(holder.__setitem__, position)
    elif kind is types.FunctionType:
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents, partial(setattr, cell, "cell_contents")
        if project.owns(holder.__code__.co_filename):
            yield holder.__defaults__, partial(setattr, holder, "__defaults__")
            for name in _names(holder.__code__):
                if name in holder.__globals__:
                    yield holder.__globals__[name], partial(holder.__globals__.__setitem__, name)
    with suppress(AttributeError):
        yield object.__getattribute__(holder, "__dict__"), _never
    for member in _members(kind):
        with suppress(AttributeError):  # The slot is empty.
            yield member.__get__(holder), partial(member.__set__, holder)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _never(_: Any) -> None:
    raise AssertionError("a __dict__ is changed in place")


@lru_cache(maxsize=1024)
def _members(kind: type) -> list[types.MemberDescriptorType]:
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        each for base in slotted for each in vars(base).values() if type(each) is types.MemberDescriptorType
    ]

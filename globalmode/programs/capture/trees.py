"""A call's arguments and results as nested objects, such as a model's cache of keys and values.

`Arguments` takes the arguments apart. `Effects` describes what a call returned and what it changed in them,
and does the same to the next call's arguments.
"""

import enum
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from globalmode.programs.capture import purity
from globalmode.programs.capture.state import is_same
from globalmode.programs.capture.symbols import Symbol
from globalmode.programs.capture.tracer import qualified
from globalmode.programs.graph import Refused

MOST_ITEMS = 20_000
_KEYED = purity.ATOMS - {int, float}
_BY_IDENTITY = (type, torch.nn.Module, FunctionType, BuiltinFunctionType, enum.Enum)


def _find_base(kind: type) -> type | None:
    """The built-in type whose items and attributes are all that an instance is made of, if there is one."""
    base = purity.native_base(kind)
    has_slots = any(vars(cls).get("__slots__") for cls in kind.__mro__)
    if has_slots or hasattr(kind, "__del__") or issubclass(kind, _BY_IDENTITY) or kind is object:
        return None
    is_simple = base in (object, list, dict, OrderedDict, slice) or issubclass(base, tuple)
    return base if is_simple or base.__name__ == "SimpleNamespace" else None


_base_of: Callable[[Any], type | None] = lru_cache(maxsize=1024)(_find_base)


class _Contents(NamedTuple):
    """All that an object holds. A dict's `items` are its values."""

    keys: tuple[Any, ...]
    items: tuple[Any, ...]
    names: tuple[str, ...]
    attributes: tuple[Any, ...]


def _contents(value: Any, base: Any) -> _Contents:
    table = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    keys: tuple[Any, ...] = ()
    if base is dict or base is OrderedDict:
        keys, items = tuple(base.keys(value)), tuple(base.values(value))
    elif base is slice:
        items = value.start, value.stop, value.step
    else:
        items = tuple(base.__iter__(value)) if hasattr(base, "__iter__") else ()
    return _Contents(keys, items, tuple(table), tuple(table.values()))


class Arguments:
    """`structure` says all about the arguments but for their `tensors` and `numbers`."""

    __slots__ = ("_positions", "numbers", "objects", "roots", "structure", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.objects: list[Any] = []
        self.roots: list[Any] = []  # classes, functions and modules, which are guarded as state
        self._positions: dict[int, int] = {}
        key: list[Any] = [len(args), *kwargs]
        self._scan((*args, *kwargs.values()), key)
        self.structure = tuple(key)

    def _scan(self, values: Sequence[Any], key: list[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind in _KEYED:
                key.append((kind, value or repr(value)))
            elif kind is int or kind is float or issubclass(kind, Symbol):
                key.append(value.__class__)
                self.numbers.append(value)
            elif id(value) in self._positions:
                key.append(self._positions[id(value)])
            elif issubclass(kind, Tensor):
                self._positions[id(value)] = len(key)
                key.append(kind)
                self.tensors.append(value)
            elif (base := _base_of(kind)) is not None:
                if len(key) > MOST_ITEMS:
                    raise Refused(f"its arguments hold more than {MOST_ITEMS:,} objects")
                contents = _contents(value, base)
                if not all(type(each) in purity.ATOMS for each in contents.keys):
                    raise Refused("an argument is a dict whose keys are neither strings nor numbers")
                self._positions[id(value)] = len(key)
                key.append((kind, len(contents.items), contents.keys, contents.names))
                self.objects.append(value)
                if kind is not base:
                    self.roots.append(kind)
                self._scan(contents.items + contents.attributes, key)
            elif issubclass(kind, _BY_IDENTITY):
                key.append(("id", id(value)))
                self.roots.append(value)
            else:
                raise Refused(f"an argument is a {qualified(kind)}, whose state no guard can read")

    def contents(self) -> list[_Contents]:
        return [_contents(value, _base_of(type(value))) for value in self.objects]


class _Built(NamedTuple):
    """An object to make, or to fill anew. Its items and attributes are positions in the list of all parts."""

    position: int
    kind: Any
    base: Any
    contents: _Contents
    is_new: bool


class Effects:
    """A recipe for a call's result, and for the new contents of the arguments that it changed.

    It works on one list of parts: the objects among the arguments, and then constants, `leaves` and new
    objects. Leaves are the tensors and symbolic numbers, which each call supplies afresh.
    """

    def __init__(
        self,
        result: Any,
        objects: Sequence[Any],
        before: Sequence[_Contents],
        is_leaf: Callable[[Any], bool],
        constants: Container[int],
    ) -> None:
        self.leaves: list[Any] = []
        self._count = len(objects)
        self._parts: list[Any] = [None] * len(objects)
        self._leaf_positions: list[int] = []
        self._steps: list[_Built] = []
        self._positions: dict[int, int | None] = {id(value): at for at, value in enumerate(objects)}
        self._is_leaf, self._constants = is_leaf, constants
        for position, (value, old) in enumerate(zip(objects, before)):
            if not all(map(is_same, _contents(value, _base_of(type(value))), old)):
                self._describe(value, position, is_new=False)
        self._result = self._add(result)
        del self._positions, self._constants

    def _add(self, value: Any) -> int:
        if id(value) in self._positions and type(value) not in purity.ATOMS:
            if (known := self._positions[id(value)]) is None:
                raise Refused("it returns an object that holds itself")
            return known
        position, self._positions[id(value)] = len(self._parts), None
        self._parts.append(None)
        if self._is_leaf(value):
            self.leaves.append(value)
            self._leaf_positions.append(position)
        elif type(value) in purity.ATOMS or id(value) in self._constants or isinstance(value, type):
            self._parts[position] = value
        else:
            self._describe(value, position, is_new=True)
        self._positions[id(value)] = position
        return position

    def _describe(self, value: Any, position: int, is_new: bool) -> None:
        base = _base_of(type(value))
        if base is None:
            raise Refused(f"it returns a new {qualified(type(value))}")
        keys, items, names, attributes = _contents(value, base)
        if not all(type(key) in purity.ATOMS for key in keys):
            raise Refused("it returns a dict whose keys are neither strings nor numbers")
        contents = _Contents(keys, tuple(map(self._add, items)), names, tuple(map(self._add, attributes)))
        self._steps.append(_Built(position, type(value), base, contents, is_new))

    def apply(self, objects: Sequence[Any], leaves: Sequence[Any]) -> Any:
        parts = self._parts.copy()
        parts[: self._count] = objects
        for position, leaf in zip(self._leaf_positions, leaves):
            parts[position] = leaf
        part = parts.__getitem__
        for position, kind, base, (keys, items, names, attributes), is_new in self._steps:
            if base is slice:
                parts[position] = slice(*map(part, items))
            elif is_new:
                parts[position] = base.__new__(kind, *[[*map(part, items)]] * issubclass(base, tuple))
            value = parts[position]
            if base is list:
                list.__setitem__(value, slice(None), map(part, items))
            elif base is dict or base is OrderedDict:
                base.clear(value)
                for key, item in zip(keys, items):
                    base.__setitem__(value, key, parts[item])
            if kind.__dictoffset__:
                table = object.__getattribute__(value, "__dict__")
                table.clear()
                table.update(zip(names, map(part, attributes)))
        return parts[self._result]

    def is_like(self, other: "Effects") -> bool:
        """Whether both build the same objects, whatever their numbers are."""
        return [(s.kind, s.contents.names, len(s.contents.items)) for s in self._steps] == [
            (s.kind, s.contents.names, len(s.contents.items)) for s in other._steps
        ]


def copier(call: tuple[Any, ...], arguments: Arguments) -> Callable[[Sequence[Any]], Any]:
    """A function that copies a call's arguments as they are now, with other numbers and the same tensors."""
    roots = set(map(id, arguments.roots))
    effects = Effects(call, (), (), lambda v: isinstance(v, Tensor) or type(v) in (int, float), roots)

    def copy(numbers: Sequence[Any]) -> Any:
        stream = iter(numbers)
        return effects.apply((), [v if isinstance(v, Tensor) else next(stream) for v in effects.leaves])

    return copy

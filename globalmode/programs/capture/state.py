"""Guards on all that a call's Python can have read: the objects that its lines reach by name.

A call that leaves those objects as it found them has no effect. Given the same objects and the same kind of
arguments, it would take the same path and leave them so again, and may therefore be skipped.

This assumes that code written in C reaches Python objects only as `purity` says, and that no other thread
changes them while the call runs.
"""

import builtins
import contextvars
import copyreg
import functools
import gc
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from operator import is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import guards
from globalmode._torch.guards import dict_version
from globalmode.function_traits import words
from globalmode.programs.capture import purity
from globalmode.programs.capture.purity import ATOMS
from globalmode.programs.capture.tracer import Reads, qualified
from globalmode.programs.graph import Refused
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_direct, spec_of
from globalmode.tensor.spec import can_be_global

MOST_OBJECTS = 200_000

# Syntax and built-in functions look these up without naming them.
_SPECIAL = words(
    """__getattr__ __call__ __enter__ __exit__ __next__ __missing__ __instancecheck__ __subclasscheck__
    __matmul__ __rmatmul__ __itruediv__"""
) | {name for kind in (int, list, dict, set, property) for name in dir(kind) if name.startswith("__")}
_CACHED = type(functools.cache(id))
_UNSET = object()


class _Table(NamedTuple):
    """A dict, and what it held under `names`, or in all if that is None."""

    live: dict[Any, Any]
    names: Collection[str] | None
    saved: dict[Any, Any]
    label: str

    def change(self) -> str | None:
        now, saved = _entries(self.live, self.names), self.saved
        for key in (*saved, *now):
            if not is_same(now.get(key, _UNSET), saved.get(key, _UNSET)):
                return self.label if self.names is None else f"{self.label}.{key}".lstrip(".")
        return self.label if self.names is None and list(now) != list(saved) else None


def _entries(table: dict[Any, Any], names: Collection[str] | None) -> dict[Any, Any]:
    if names is None:
        return dict(dict.items(table))
    if len(names) < len(table):
        return {name: table[name] for name in names if name in table}
    return {name: value for name, value in table.items() if name in names}


def is_same(one: Any, other: Any) -> bool:
    """Whether Python code cannot tell two values apart, other than by their addresses."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) in (tuple, torch.Size):
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) in ATOMS and repr(one) == repr(other)


class Snapshot:
    """The objects that `reads` reaches from a module and from `roots`, as they are now.

    It does not hold the module, which holds it, so that deleting a model frees its memory at once.
    """

    def __init__(self, module: torch.nn.Module, roots: Iterable[Any], reads: Reads) -> None:
        walk = _Walk(module, roots, reads)
        self.reads_size = reads.size
        self.ids = set(walk.seen)
        self.tensors, self.codes = walk.tensors, walk.found
        self._class, self._dict = type(module), vars(module)
        self._tables, self._settings = walk.tables, walk.settings
        self._dicts = [table.live for table in walk.tables]
        self._versions = list(map(dict_version, self._dicts))
        self._holders, self._labels = list(walk.holders.values()), walk.labels
        self._held = [gc.get_referents(holder) for holder in self._holders]
        self._all_held = gc.get_referents(*self._holders)
        self._lists = [holder for holder in self._holders if isinstance(holder, list)]
        self._items = list(map(list, self._lists))
        self._lengths = list(map(len, self._lists))
        self._plain = [t for t in self.tensors.values() if not isinstance(t, GlobalTensor)]
        self._global = [t for t in self.tensors.values() if isinstance(t, GlobalTensor)]
        self._check_plain = guards.tensor_check(self._plain)
        self._layouts = list(map(_layout, self._global))

    def change(self, module: torch.nn.Module) -> str | None:
        """The name of something that has changed, if anything has."""
        if type(module) is not self._class or vars(module) is not self._dict:
            return "the module's class"
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:
            for table, new, old in zip(self._tables, versions, self._versions):
                if new != old and (name := table.change()) is not None:
                    return name
            self._versions = versions
        held = gc.get_referents(*self._holders)
        is_as_long = len(held) == len(self._all_held) and list(map(len, self._lists)) == self._lengths
        if not (is_as_long and all(map(is_, held, self._all_held))):
            for holder, before in zip(self._holders, self._held):
                if not is_same(tuple(gc.get_referents(holder)), tuple(before)):
                    return self._labels[id(holder)]
            self._all_held = held
        for ask, answer, label in self._settings:
            if not is_same(ask(), answer):
                return label
        if not self._check_plain(*self._plain) or list(map(_layout, self._global)) != self._layouts:
            return "the shape, dtype or layout of a weight"
        return None

    def holds_any(self, tensors: Iterable[Tensor], objects: Iterable[Any]) -> bool:
        """Whether an argument is a part of the state too, which Python could tell with `is` or by a write."""
        return not self.ids.isdisjoint(map(id, (*tensors, *(o for o in objects if not isinstance(o, tuple)))))

    def restore(self) -> None:
        """Undo what a rehearsal has written into dicts, lists and closures."""
        for table in self._tables:
            if table.change() is not None:
                for key in _entries(table.live, table.names).keys() - table.saved.keys():
                    del table.live[key]
                dict.update(table.live, table.saved)
        for holder, items in zip(self._lists, self._items):
            holder[:] = items
        for holder, held in zip(self._holders, self._held):
            if type(holder) is CellType and held:
                holder.cell_contents = held[0]


def _layout(tensor: GlobalTensor) -> tuple[object, ...]:
    return spec_of(tensor), is_direct(tensor), tensor.requires_grad


class _Walk:
    def __init__(self, module: torch.nn.Module, roots: Iterable[Any], reads: Reads) -> None:
        self.reads = reads
        self.names = frozenset(reads.names)
        self.class_names = self.names | _SPECIAL
        self.exposed = tuple(reads.exposed)
        self.seen: dict[int, Any] = {}
        self.tables: list[_Table] = []
        self.holders: dict[int, Any] = {}
        self.labels: dict[int, str] = {}
        self.settings: list[tuple[Callable[[], Any], Any, str]] = []
        self.tensors: dict[int, Tensor] = {}
        self.found: set[int] = set()  # the code of the functions that were reached
        self.pending: list[tuple[Any, str]] = [(root, qualified(root)) for root in (*roots, *reads.imports)]
        self.pending += [(GlobalTensor, "GlobalTensor"), (module, type(module).__name__)]
        self._follow_globals()
        for ask in reads.settings:
            self._ask(ask, f"{qualified(ask)}()")
        while self.pending:
            value, label = self.pending.pop()
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(value, label)
            if len(self.seen) > MOST_OBJECTS:
                raise Refused(f"it can reach more than {MOST_OBJECTS:,} objects, such as {label}")
        self.holders.pop(id(module), None)

    def _follow_globals(self) -> None:
        """Take from a Python module only the attributes that were spelled out, as in `torch.nn.Linear`."""
        wanted: dict[int, tuple[dict[str, Any], set[str]]] = {}

        def look_up(table: dict[str, Any], name: str) -> Any:
            wanted.setdefault(id(table), (table, set()))[1].add(name)
            return table.get(name, _UNSET)

        for table, chains in self.reads.chains.values():
            for chain in chains:
                value, length = look_up(table, chain[0]), 1
                if value is _UNSET:
                    value = look_up(vars(builtins), chain[0])
                while type(value) is ModuleType and length < len(chain):
                    module, value, length = value, look_up(vars(value), chain[length]), length + 1
                    if value is _UNSET:
                        value = look_up(vars(module), "__getattr__")
                        break
                self.pending.append((value, ".".join(chain[:length])))
        for table, names in wanted.values():
            label = table.get("__name__", "")
            self.tables.append(
                _Table(table, names, _entries(table, names), "" if label == "__main__" else label)
            )

    def _visit(self, value: Any, label: str) -> None:
        kind = type(value)
        if value is copyreg.dispatch_table:  # `copy` looks classes up in it, and calls none of them
            self.tables.append(_Table(value, None, dict(value), label))
        elif kind is dict or kind is OrderedDict:
            self._dict(value, label)
        elif issubclass(kind, type):
            self._class(value, label)
        elif kind is FunctionType:
            self._function(value, label)
        elif kind is BuiltinFunctionType:
            if not purity.is_pure_call(value) and not purity.is_torch_function(value):
                raise Refused(f"it uses {qualified(value)}()")
            if value.__module__ is None and not isinstance(value.__self__, type):  # a bound method
                self.pending.append((value.__self__, label))
        elif not issubclass(kind, purity.CONSTANTS) or (kind not in ATOMS and _is_python(kind)):
            self._instance(value, label)

    def _instance(self, value: Any, label: str) -> None:
        kind = type(value)
        base = purity.native_base(kind)
        if _torch.is_op_or_packet(value) or hasattr(base, "__members__") or base.__module__ == "_abc":
            return
        if base is not kind:
            self.pending.append((kind, kind.__name__))
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        if issubclass(kind, Tensor):
            if not can_be_global(value):
                raise Refused(f"{label} is not a dense tensor in memory")
            self.tensors[id(value)] = value
        elif base is threading.local:
            attributes = vars(value)
        elif base is contextvars.ContextVar:
            self._ask(functools.partial(value.get, _UNSET), label)
            self.pending += [(held, label) for held in gc.get_referents(value)]
        elif base is weakref.ref:
            self._ask(value, label)
        elif base is _CACHED:  # The results are taken to be constants. Clearing the cache drops the keys.
            cache = next(held for held in gc.get_referents(value) if type(held) is dict)
            self.tables.append(_Table(cache, None, dict(cache), f"the cache of {label}"))
            self.pending.append((value.__wrapped__, label))
        elif base in purity.HOLDERS or issubclass(base, tuple):
            self._hold(value, label)
            if issubclass(base, dict):
                self._dict(value, label)
            if base is not object or kind.__basicsize__ > torch.nn.Module.__basicsize__ or attributes is None:
                self.pending += [(held, label) for held in gc.get_referents(value) if held is not attributes]
        elif base is not ModuleType and not issubclass(base, purity.CONSTANTS):
            raise Refused(f"it uses {label}, a {qualified(kind)} whose state no guard can read")
        if attributes is not None:
            is_exposed = issubclass(kind, self.exposed) and not issubclass(kind, ModuleType | Tensor)
            names = self.class_names if base is ModuleType else self.names
            self._table(attributes, None if is_exposed else names, label)

    def _class(self, cls: type, label: str) -> None:
        if purity.native_base(cls) is cls:
            if not purity.is_pure_class(cls):
                raise Refused(f"it uses {qualified(cls)}")
            return
        (table,) = gc.get_referents(vars(cls))  # the dict behind the read-only view
        self._table(table, self.class_names, cls.__name__)
        self.pending += [
            (other, other.__name__) for other in (*cls.__bases__, type(cls)) if _is_python(other)
        ]

    def _function(self, function: FunctionType, label: str) -> None:
        self._table(vars(function), self.names, label)
        if id(function.__code__) in self.reads.codes:
            self._hold(function, label)
            self._find(function.__code__)
            self.pending += [(function.__defaults__, label), (function.__kwdefaults__, label)]
            self.pending += zip(function.__closure__ or (), function.__code__.co_freevars)

    def _find(self, code: CodeType) -> None:
        if id(code) not in self.found:
            self.found.add(id(code))
            for constant in code.co_consts:
                if type(constant) is CodeType:
                    self._find(constant)

    def _dict(self, table: dict[Any, Any], label: str) -> None:
        self._table(table, self.names if table is sys.modules else None, label)
        if isinstance(table, OrderedDict) and len(table) > 1:  # `move_to_end` leaves the version as it is
            self._ask(lambda: tuple(OrderedDict.keys(table)), label)

    def _table(self, table: dict[Any, Any], names: Collection[str] | None, label: str) -> None:
        saved = _entries(table, names)
        self.tables.append(_Table(table, names, saved, label))
        for key, value in saved.items():
            if type(value) not in ATOMS and key != PROGRAMS:
                is_inline = key in guards.MODULE_TABLES or type(key) is not str
                self.pending.append((value, label if is_inline else f"{label}.{key}"))
            if type(key) not in ATOMS:
                self.pending.append((key, label))

    def _hold(self, holder: Any, label: str) -> None:
        if type(holder) not in (tuple, frozenset):
            self.holders[id(holder)], self.labels[id(holder)] = holder, label

    def _ask(self, ask: Callable[[], Any], label: str) -> None:
        self.settings.append((ask, ask(), label))
        self.pending.append((self.settings[-1][1], label))


def _is_python(cls: type) -> bool:
    return purity.native_base(cls) is not cls


PROGRAMS = "_recorded_calls"
"""The attribute in which a module keeps its programs."""

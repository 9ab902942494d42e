"""Finding out which lines of Python a call runs, and so which names it can have read or written.

Python's trace hook tells of each line, and its profile hook of each call into C. Neither sees a value:
`state` looks those up afterwards, by following the names.
"""

import builtins
import copyreg
import dis
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from globalmode._torch import guards
from globalmode.function_traits import words
from globalmode.paths import PACKAGE
from globalmode.programs.capture import purity


def _ours(*names: str) -> tuple[str, ...]:
    return tuple(os.path.join(PACKAGE, *name.split("/")) for name in names)


# These answer from a program's key, or are the recorder itself. Nothing below them is traced.
_TRUSTED = (
    *_ours("programs/", "tensor/global_tensor.py", "comm/world.py"),
    *(torch.overrides.__file__, guards.OPS_FILE, "<frozen abc>", "<frozen importlib"),
)
_TRUSTED_NAMES = words("current_global_mode is_in_block adapter_of own")
# These stand between two pieces of the user's code. The rest of globalmode is not for a program to skip.
_TRACED = _ours("script/", "mode/encoders.py", "custom_op/", "_torch/", "sbp.py", "arguments.py")
_REFUSED = {
    torch.overrides.TorchFunctionMode.__enter__.__code__: "it enters a torch function mode",
    vars(torch.autograd.Function)["apply"].__func__.__code__: "it applies an autograd.Function",
}
# C code calls into these, so no name leads to them. Nobody replaces them, or ours.
_UNCHANGING = (PACKAGE, copyreg.__file__, os.path.join(os.path.dirname(np.__file__), "_core", ""))
_MODULE_FILE = torch.nn.modules.module.__file__
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_SLOT_WRAPPERS = frozenset(["__getattribute__", "__setattr__", "__delattr__"])


@dataclass(slots=True)
class _Line:
    """What one line can read and write."""

    chains: list[tuple[str, ...]] = field(default_factory=list)  # a global, and attributes of it in turn
    names: set[str] = field(default_factory=set)  # attributes, and strings that may serve as such
    exposed: list[str | None] = field(default_factory=list)  # the locals whose `__dict__` it takes


@lru_cache(maxsize=4096)
def _lines_of(code: CodeType) -> dict[int | None, _Line]:
    lines: dict[int | None, _Line] = defaultdict(_Line)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        line = lines[step.positions and step.positions.lineno]
        if step.opname.endswith(("_GLOBAL", "_NAME")) and step.opname != "IMPORT_NAME":
            end = position + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            line.chains.append(tuple(each.argval for each in steps[position:end]))
        elif step.opcode in dis.hasname:
            line.names.add(step.argval)
            if step.argval == "__dict__" and code.co_filename != _MODULE_FILE:
                before = steps[position - 1]
                is_local = before.opname in ("LOAD_FAST", "LOAD_DEREF")
                line.exposed.append(before.argval if is_local else None)
        elif step.opcode in dis.hasconst:
            constants = step.argval if isinstance(step.argval, tuple | frozenset) else [step.argval]
            line.names.update(*({text, *text.split(".")} for text in constants if type(text) is str))
    return dict(lines)


@dataclass
class Reads:
    """All that the traced calls of one module have named so far. It only grows."""

    codes: dict[int, CodeType] = field(default_factory=dict)
    chains: dict[int, tuple[dict[str, Any], set[tuple[str, ...]]]] = field(default_factory=dict)
    """For each table of globals, by its id: the table, and what was looked up in it."""
    names: set[str] = field(default_factory=lambda: {guards.CALL_METHOD})
    exposed: set[type] = field(default_factory=set)
    """Classes of whose instances any attribute may have been read, as through `vars`."""
    imports: set[ModuleType] = field(default_factory=set)
    settings: set[Callable[[], Any]] = field(default_factory=set)

    @property
    def size(self) -> int:
        tables = self.codes, self.names, self.exposed, self.imports, self.settings
        return sum(map(len, tables)) + sum(len(chains) for _, chains in self.chains.values())


class Tracer:
    """Adds to `reads` while it runs. It calls `refuse` with the first thing that no guard can cover."""

    def __init__(self, reads: Reads, refuse: Callable[[str], None]) -> None:
        self.reads, self.refuse = reads, refuse
        self.is_on = False
        self.addresses: set[tuple[int, str]] = set()  # each result of `id`, and the file that asked
        self.codes: list[CodeType] = []
        self._followers: dict[tuple[int, int], Any] = {}
        self._trusted: FrameType | None = None
        self._awaited: Any = None  # a torch function that was called, and has yet to reach the recorder

    @contextmanager
    def seeing_names(self) -> Iterator[None]:
        """No hook shows a built-in function's arguments, so those that take a name are replaced meanwhile."""
        originals = {name: vars(builtins)[name] for name in (*_BY_NAME, "vars", "id", "__import__")}
        stand_ins = {name: self._by_name(originals[name]) for name in _BY_NAME}
        stand_ins |= {"vars": self._vars(vars), "id": self._id(id), "__import__": self._import(__import__)}
        table = vars(builtins)
        table.update(stand_ins)
        try:
            yield
        finally:
            table.update(originals)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.is_on = True
        self.resume()
        try:
            return function(*args, **kwargs)
        finally:
            self.is_on = False
            sys.settrace(None)
            sys.setprofile(None)

    def pause(self) -> None:
        sys.settrace(None)
        sys.setprofile(None)

    def resume(self) -> None:
        if self.is_on:
            sys.settrace(self._on_call)
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        self.is_on = False
        self.pause()

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._trusted is not None:
            return None
        code = frame.f_code
        key = id(code), id(frame.f_globals)
        follower = self._followers.get(key, key)
        if follower is key:
            follower = self._followers[key] = self._follower(frame)
        if follower is _TRUST:
            self._trusted = frame
            if code.co_name == "__torch_function__":
                self._awaited = None
            return None
        return follower

    def _follower(self, frame: FrameType) -> Any:
        """The trace function for frames of this code."""
        code, reads = frame.f_code, self.reads
        file, is_ours = code.co_filename, code.co_filename.startswith(PACKAGE)
        if file == __file__ and code.co_name == "stand_in":
            return None
        is_cleanup = code.co_name in ("remove", "_remove") and file.endswith(("weakref.py", "_weakrefset.py"))
        if code in _REFUSED:
            self.refuse(_REFUSED[code])
        if file.startswith(_TRUSTED) or (is_ours and code.co_name in _TRUSTED_NAMES) or is_cleanup:
            return _TRUST
        if (is_ours and not file.startswith(_TRACED)) or guards.is_compiled_call(code):
            self.refuse(f"it calls {code.co_qualname}" if is_ours else "it calls a compiled function")
            return None
        reads.codes[id(code)] = code
        if not file.startswith(_UNCHANGING):
            self.codes.append(code)
        _, chains = reads.chains.setdefault(id(frame.f_globals), (frame.f_globals, set()))
        unseen = dict(_lines_of(code))

        def follow(frame: FrameType, event: str, arg: Any) -> Any:
            line = unseen.pop(frame.f_lineno, None)
            if line is not None:
                chains.update(line.chains)
                reads.names |= line.names
                if line.exposed or not line.names.isdisjoint(_SLOT_WRAPPERS):
                    unseen[frame.f_lineno] = line
                    self._look_at_locals(frame.f_locals, line)
            return follow

        return follow

    def _look_at_locals(self, values: dict[str, Any], line: _Line) -> None:
        self.reads.names.update(value for value in values.values() if type(value) is str)
        self.reads.exposed.update(type(values[name]) if name in values else object for name in line.exposed)

    def _on_event(self, frame: FrameType, event: str, func: Any) -> None:
        if self._trusted is not None:
            if frame is self._trusted and event == "return":
                self._trusted = None
        elif event == "c_call":
            if func is warnings.warn:
                self.reads.settings.add(warning_filters)
            if frame.f_code.co_filename == __file__ or purity.is_pure_call(func):
                return
            if purity.copies_attributes(func):
                self.reads.exposed.add(type(func.__self__))
            elif purity.is_torch_function(func) and self._awaited is None:
                self._awaited = func
            else:
                self.refuse(f"it calls {qualified(self._awaited or func)}()")
        elif event != "call" and event != "return" and self._awaited is not None:
            func, self._awaited = self._awaited, None
            if purity.is_setting(func):
                self.reads.settings.add(func)
            else:
                self.refuse(f"it calls {qualified(func)}()")

    def _by_name(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(owner: Any, name: str, /, *rest: Any) -> Any:
            if self._trusted is None and sys.gettrace() == self._on_call:
                self.reads.names.add(name)
                if name == "__dict__":
                    self.reads.exposed.add(type(owner))
            return original(owner, name, *rest)

        return stand_in

    def _vars(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*owner: Any) -> Any:
            if self._trusted is None and sys.gettrace() == self._on_call:
                self.reads.exposed.update(map(type, owner))
            return original(*owner) if owner else sys._getframe(1).f_locals

        return stand_in

    def _id(self, original: Callable[[object], int]) -> Callable[[object], int]:
        def stand_in(thing: object, /) -> int:
            if sys.gettrace() == self._on_call:
                self.addresses.add((original(thing), sys._getframe(1).f_code.co_filename))
            return original(thing)

        return stand_in

    def _import(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            module = original(*args, **kwargs)
            if self._trusted is None and sys.gettrace() == self._on_call:
                self.reads.imports.add(module)
            return module

        return stand_in


_TRUST = object()


def warning_filters() -> str:
    """A warning that these hide has no effect. Showing one runs Python, for which the call is refused."""
    return repr(warnings.filters)


def qualified(thing: Any) -> str:
    """A function's or class's name, as a user would write it."""
    module = getattr(thing, "__module__", None)
    name: str = getattr(thing, "__qualname__", None) or type(thing).__qualname__
    name = re.sub(r"pybind11_\w+\.", "", name)
    return name if module in (None, "builtins", "__main__") else f"{module}.{name}"

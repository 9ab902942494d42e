"""Giving followers the code of ops that torch does not come with.

A library's op is imported. One that the user defined is pickled with all that it refers to, and again at
each use, since it may read a global that has changed. An op that neither way brings over is `Unsendable`.
"""

import importlib
import inspect
import io
import itertools
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch

from globalmode import _torch
from globalmode._torch import Op, library
from globalmode.comm import objects, world
from globalmode.comm.source_lines import is_machinery
from globalmode.custom_op.definition import CustomOp
from globalmode.custom_op.patterns import GIVEN_RULES
from globalmode.engine import commands
from globalmode.errors import Unsendable
from globalmode.leader.handles import Handles
from globalmode.rules.table import RULES, has_rule

_MOST_DEFINITIONS = 256  # of one op. Followers cannot drop one, and an op that counts its calls never stops.
_GETATTR = getattr
_names = (f"globalmode_copies::op{number}" for number in itertools.count())


class _Known(NamedTuple):
    number: int | None
    """None if the followers cannot have it."""
    pickled: bytes | None = None
    """None if they have imported it."""


def is_builtin(op: Op) -> bool:
    return op.namespace in ("aten", "prims") and op not in GIVEN_RULES


class Ops:
    """The ops that the followers have. `define` has them load a pickle, and says whether all could."""

    def __init__(self, handles: Handles, define: Callable[[int, bytes], bool]) -> None:
        self._handles, self._define = handles, define
        self._known: dict[Op, _Known] = {}
        self._counts: Counter[Op] = Counter()

    def number_of(self, op: Op, *, only_imported: bool = False) -> int:
        """A pickled op has its kernels, its fake and its rule, but neither a backward nor autocast."""
        known = self._known.get(op)
        if known is None and (origin := _origin(op)) is not None:
            known = self._sent(_dumps(_Import(op, origin)), is_import=True)
        if known is None or known.pickled is not None:
            may_define = library.definition_of(op) and self._counts[op] < _MOST_DEFINITIONS
            pickled = _dumps(op) if may_define else None
            if known is None or known.pickled != pickled:
                self._counts[op] += 1
                self._handles.free((known and known.number) or 0)
                known = self._sent(pickled, is_import=False) or _Known(None, pickled)
        self._known[op] = known
        if known.number is None or (only_imported and known.pickled is not None):
            raise Unsendable
        return known.number

    def forget(self) -> None:
        while self._known:
            self._handles.free(self._known.popitem()[1].number or 0)

    def _sent(self, pickled: bytes | None, is_import: bool) -> _Known | None:
        number = self._handles.new_number()
        if pickled is None or not self._define(number, pickled):
            return None
        return _Known(number, None if is_import else pickled)


def define(pickled: bytes | None) -> Any:
    """A collective. Followers give the pickle and get the op; all get None if any could not load it."""
    loaded: Any = True
    if pickled is not None:
        loaded = None
        with suppress(Exception):
            loaded = pickle.loads(pickled)
    return loaded if all(objects.all_gather_object(loaded is not None)) else None


def pickled_by_value(value: object) -> bytes:
    if (data := _dumps(value)) is None:
        raise Unsendable
    return data


def is_installed(module: ModuleType | None) -> bool:
    """Importing the user's own module would repeat its effects, and miss what the script has set in it."""
    file = getattr(module, "__file__", None)
    if module is None or module.__name__ == "__main__":
        return False
    return file is None or is_machinery(file) or "-packages" in file


def _origin(op: Op) -> str | None:
    """The installed module whose import is likely to define the op."""
    definition = library.definition_of(op)
    name = op.namespace if definition is None else _body_name(definition)[0]
    is_loaded = definition is None and (op.namespace == "aten" or torch.ops.loaded_libraries)
    return name if is_installed(sys.modules.get(name)) else "torch" if is_loaded else None


def _body_name(definition: Any) -> tuple[str, str]:
    body = inspect.unwrap(library.kernels_of(definition)[None])
    return getattr(body, "__module__", ""), getattr(body, "__qualname__", "")


class _Import:
    def __init__(self, op: Op, module: str) -> None:
        self.op, self.module = op, module

    def __reduce__(self) -> tuple[Any, ...]:
        op, definition = self.op, library.definition_of(self.op)
        rule = _dumps(RULES[op]) if op in GIVEN_RULES else None
        files = sorted(torch.ops.loaded_libraries) if definition is None else []
        return _imported, (
            self.module,
            files,
            str(op),
            definition and _body_name(definition),
            rule,
            has_rule(op),
        )


def _imported(module: str, files: list[str], name: str, body: Any, rule: bytes | None, is_split: bool) -> Any:
    importlib.import_module(module)
    for file in files:
        torch.ops.load_library(file)
    op: Any = torch.ops
    for part in name.split("."):
        op = getattr(op, part)
    if body is not None and _body_name(library.definition_of(op)) != body:  # Names can go by order.
        return None
    if rule is not None:
        RULES[op] = pickle.loads(rule)
        commands.forget_decisions()
    return op if has_rule(op) == is_split else None


def _dumps(value: object) -> bytes | None:
    file = io.BytesIO()
    try:
        with ExitStack() as stack, _torch.unseen():
            Pickler(file, stack).dump(value)
    except Exception:  # Pickling runs other people's code.
        return None
    return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It takes the user's own modules by value, for as long as `stack` is open."""

    def __init__(self, file: io.BytesIO, stack: ExitStack) -> None:
        super().__init__(file)
        self._stack = stack

    def reducer_override(self, value: Any) -> Any:
        if _torch.is_op(value):
            if is_builtin(value) or (definition := library.definition_of(value)) is None:
                return _imported, (_origin(value), [], str(value), None, None, has_rule(value))
            return _overload_of, (definition,)
        if library.is_definition(value):
            op = _torch.overloads(value)[0]
            parts = library.kernels_of(value), library.registered_fake(value), RULES.get(op)
            return _new_definition, library.signature_of(value), parts, None, None, _fill_definition
        if isinstance(value, torch.memory_format):
            return _attribute, ("torch", str(value).removeprefix("torch."))
        if value is getattr or value is _GETATTR:  # A recording replaces it, and methods are pickled by it.
            return _attribute, ("builtins", "getattr")
        if isinstance(value, CustomOp):  # Its kernels need it for their arguments.
            return object.__new__, (type(value),), vars(value) | {"_registrations": [], "_only": None}
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            memory = value.detach().cpu().contiguous().view(-1).view(torch.uint8).clone().numpy()
            return _tensor, (memory, value.dtype, value.shape, value.device.type)
        if isinstance(value, torch.Tensor):
            raise Unsendable
        if isinstance(value, FunctionType | type | ModuleType):
            self._take_by_value(value if isinstance(value, ModuleType) else sys.modules.get(value.__module__))
        return super().reducer_override(value)

    def _take_by_value(self, module: ModuleType | None) -> None:
        if module is None or is_installed(module):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._stack.callback(cloudpickle.unregister_pickle_by_value, module)


def _attribute(module: str, name: str) -> Any:
    return getattr(sys.modules[module], name)


def _tensor(memory: Any, dtype: torch.dtype, shape: torch.Size, device_type: str) -> torch.Tensor:
    return torch.tensor(memory).view(dtype).view(shape).to(world.local_device(device_type))


def _overload_of(definition: Any) -> Op:
    return _torch.overloads(definition)[0]


def _new_definition(schema: str, mutated: list[str], tags: list[str]) -> Any:
    """Without its kernels at first, since they may refer to it."""
    options: Any = {"mutates_args": mutated, "schema": schema, "tags": [getattr(torch.Tag, t) for t in tags]}
    return torch.library.custom_op(next(_names), lambda *args, **kwargs: None, **options)


def _fill_definition(definition: Any, parts: tuple[dict[str | None, Any], Any, Any]) -> None:
    kernels, fake, rule = parts
    for device_type, kernel in kernels.items():
        definition.register_kernel(device_type, kernel)
    if fake is not None:
        definition.register_fake(fake)
    if rule is not None:
        RULES[_overload_of(definition)] = rule

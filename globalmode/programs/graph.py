"""A recorded call as data: torch functions on whole shapes, with the layouts that the engine chose.

A graph is the same on all ranks and holds no tensor, so it can be pickled and lowered in another process.
"""

import hashlib
import importlib
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch

from globalmode import _torch
from globalmode.comm.source_lines import SourceLine
from globalmode.tensor.sharding import Sharding


class Refused(Exception):
    """Why a call cannot become a program, as the end of a sentence."""


@dataclass(frozen=True, slots=True)
class Ref:
    """In a node's arguments: the value at this position of `Graph.values`."""

    index: int

    def __repr__(self) -> str:
        return f"%{self.index}"


@dataclass(slots=True)
class Value:
    """A tensor of the graph. `sharding` is None for a plain one."""

    sharding: Sharding | None
    dtype: torch.dtype
    device_type: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    lopsided: int
    has_piece: bool
    """Whether ops can run on its piece as it is: it is neither a partial sum nor an indirect view."""
    requires_grad: bool
    base: int | None
    """The value whose memory it shares, if it was made as a view."""

    @property
    def cuts(self) -> dict[int, tuple[int, ...]]:
        return {} if self.sharding is None or self.is_stored else self.sharding.layout.cuts

    @property
    def is_stored(self) -> bool:
        return self.sharding is not None and self.sharding.is_stored


class Settings(NamedTuple):
    """The grad mode, and autocast's dtype for each type of device on which it is on."""

    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @staticmethod
    def now() -> "Settings":
        return Settings(torch.is_grad_enabled(), _torch.autocast_dtypes())


class Work(NamedTuple):
    flops: int
    is_split: bool


UNREAD = "not read by Python"


def split(tensor: torch.Tensor, samples: int | None) -> None:
    """Stands in a node for cutting a whole tensor as its result is cut, which sends nothing.

    `samples` is how many samples `sbp.auto` found in it, or None if it follows another operand's cuts.
    A node that is not local may also send the tensor to its result's ranks.
    """


def size(tensor: torch.Tensor, dim: int) -> int:
    return tensor.shape[dim]


def attribute(tensor: torch.Tensor, name: str) -> Any:
    return getattr(tensor, name)


def method(tensor: torch.Tensor, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


@dataclass(slots=True)
class Node:
    """One call of a torch function, or one step of arithmetic on sizes."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[int] = field(default_factory=list)
    settings: Settings | None = None
    """None for arithmetic on sizes."""
    is_local: bool = True
    """Whether each rank gets its pieces of the results by making the call on its pieces."""
    returns: Literal["one", "several", "nested"] = "one"
    writes: list[int] = field(default_factory=list)
    draws: bool = False
    checks_values: bool = False
    """See `engine.value_checks`."""
    has_data_shape: bool = False
    """Whether the results' shapes may depend on a tensor's values, as with `nonzero` or an unknown op."""
    read: Any = UNREAD
    """What Python got from the call and may have branched on. A replay has to get the same."""
    work: Work | None = None
    gathers: tuple[tuple[int, torch.dtype], ...] = ()
    """The sharded weights that a local call takes whole, each with the dtype in which it travels."""
    source: SourceLine | None = field(default=None, repr=False)
    operands: list[int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.operands = indices_in((*self.args, *self.kwargs.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        rest = [getattr(self, name) for name in self.__slots__[1:-1]]
        return _named_node, (name_of(self.func) or self.func, *rest)


@dataclass
class Graph:
    settings: Settings
    is_dynamic: bool = False
    """Whether sizes are worked out at each replay. The shapes in `values` are then only examples."""
    values: list[Value | None] = field(default_factory=list)
    """None stands for a number."""
    nodes: list[Node] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    """The tensors and then the numbers among the arguments."""
    state: list[int] = field(default_factory=list)
    """Weights, buffers and the other tensors that the Python found for itself."""
    outputs: list[int] = field(default_factory=list)

    def tensor(self, index: int) -> Value:
        value = self.values[index]
        assert value is not None
        return value

    def root(self, index: int) -> int:
        """The value that owns this one's memory."""
        while (base := self.tensor(index).base) is not None:
            index = base
        return index

    @property
    def calls(self) -> list[Node]:
        """The nodes of torch functions."""
        return [node for node in self.nodes if node.settings is not None]

    @cached_property
    def is_shared(self) -> bool:
        """Whether all ranks have to run it together."""
        return any(value is not None and value.sharding is not None for value in self.values)

    def fingerprint(self) -> int:
        """Equal on ranks that have recorded the same."""
        kinds: dict[Any, int] = {}  # Layers repeat, and it is slow to spell out each one's layouts again.
        values = [value and (kinds.setdefault(_KIND(value), len(kinds)), value.base) for value in self.values]
        steps = [
            (kinds.setdefault((node.func, *_STEP(node)), len(kinds)), *_WIRING(node)) for node in self.nodes
        ]
        names = [[name_of(x) or x.__name__ if callable(x) else x for x in kind] for kind in kinds]
        text = repr((self.settings, self.inputs, self.state, self.outputs, names, values, steps))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


_OWN = ("args", "kwargs", "results", "writes", "gathers")
_WIRING = operator.attrgetter(*_OWN)
_STEP = operator.attrgetter(*[n for n in Node.__slots__ if n not in (*_OWN, "func", "source", "operands")])
_KIND = operator.attrgetter(*[name for name in Value.__slots__ if name != "base"])


def indices_in(arguments: Iterable[Any]) -> list[int]:
    """Of the values that a node's arguments refer to, in order."""
    found = []
    for value in arguments:
        kind = type(value)
        if kind is Ref:
            found.append(value.index)
        elif kind is tuple or kind is list or kind is dict:
            found += indices_in(value.values() if kind is dict else value)
        elif kind is slice:
            found += indices_in((value.start, value.stop, value.step))
    return found


def name_of(func: Any) -> str | None:
    """Where torch keeps one of its functions. Pickle would look for many of them in the wrong place."""
    if hasattr(func, "overloadpacket") or hasattr(func, "overloads"):
        return f"ops.{func}"
    return _names().get(id(func), (None,))[0]


@cache
def _names() -> dict[int, tuple[str, object]]:
    homes = {"Tensor.": torch.Tensor, "nn.functional.": torch.nn.functional, "": torch}
    found: dict[int, tuple[str, object]] = {}
    for prefix, home in homes.items():
        for table in map(vars, getattr(home, "__mro__", [home])):
            for name, value in table.items():
                if callable(value):
                    found.setdefault(id(value), (prefix + name, value))
    return found


def _named_node(func: Any, *rest: Any) -> Node:
    if isinstance(func, str):
        func = operator.attrgetter(func)(importlib.import_module("torch"))
    return Node(func, *rest)

"""Recording what this rank sent, what fell back to gathering, and how much arithmetic was split."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from globalmode.comm.source_lines import SourceLine, caller


@dataclass(frozen=True)
class Collective:
    """One step of communication, as this rank saw it."""

    name: str
    detail: str
    bytes_sent: int
    source: SourceLine

    def __str__(self) -> str:
        return f"{self.source}: {self.name} {self.detail}, {self.bytes_sent} bytes sent"


@dataclass(frozen=True)
class Fallback:
    """An op that had no rule, and so ran whole on every rank."""

    op: str
    source: SourceLine

    def __str__(self) -> str:
        return f"{self.source}: {self.op} has no layout rule and ran on gathered inputs"


@dataclass(frozen=True)
class Work:
    """Heavy arithmetic: what one process would do, this rank's part, and whether it was shared out."""

    flops: int
    own_flops: int
    is_split: bool
    source: SourceLine


@dataclass(frozen=True)
class Replay:
    """A call of a module that ran as a program."""

    module: str


@dataclass(frozen=True)
class Refusal:
    """A module whose calls recur but do not become a program."""

    module: str
    reason: str
    source: SourceLine

    def __str__(self) -> str:
        return f"{self.source}: {self.module} runs op by op, because {self.reason}"


@dataclass(frozen=True)
class Mapped:
    """A call of `gm.map`, on the first rank: how many items each rank ran, and in how many seconds."""

    loads: dict[int, tuple[int, float]]
    seconds: float


@dataclass(frozen=True)
class Spread:
    """Heavy work had its input cut, within this outermost module if there is one."""

    module: str | None
    how: str


Event = Collective | Fallback | Work | Replay | Refusal | Mapped | Spread


class Listener(Protocol):
    def add(self, event: Event) -> None: ...


listeners: list[Listener] = []
"""Who is recording. Hot paths test this before they work out an event."""


@dataclass(eq=False)
class Trace:
    """What `trace()` saw on this rank."""

    collectives: list[Collective] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    replays: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    flops: int = 0
    own_flops: int = 0
    split_flops: int = 0

    @property
    def bytes_sent(self) -> int:
        return sum(collective.bytes_sent for collective in self.collectives)

    @property
    def split_fraction(self) -> float:
        """The share of convolution, matmul and attention arithmetic that was split among ranks."""
        return self.split_flops / self.flops if self.flops else 0.0

    def add(self, event: Event) -> None:
        if isinstance(event, Collective):
            self.collectives.append(event)
        elif isinstance(event, Fallback):
            self.fallbacks.append(event)
        elif isinstance(event, Replay):
            self.replays.append(event.module)
        elif isinstance(event, Refusal):
            self.refusals.append(event)
        elif isinstance(event, Work):
            self.flops += event.flops
            self.own_flops += event.own_flops
            self.split_flops += event.flops * event.is_split

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.collectives, *self.fallbacks])) or "no collectives, no fallbacks"


@contextmanager
def trace() -> Iterator[Trace]:
    """Record this rank's collectives, fallbacks and arithmetic, each with its source line."""
    log = Trace()
    listeners.append(log)
    try:
        yield log
    finally:
        listeners.remove(log)


@contextmanager
def only(*chosen: Listener) -> Iterator[None]:
    """Keep events from the other listeners, for work that the user's program has not asked for."""
    others, listeners[:] = listeners[:], chosen
    try:
        yield
    finally:
        listeners[:] = others


def emit(event: Event) -> None:
    for listener in listeners:
        listener.add(event)


def record_collective(name: str, detail: str, bytes_sent: int) -> None:
    if listeners:
        emit(Collective(name, detail, bytes_sent, caller()))


def record_fallback(op: str) -> None:
    if listeners:
        emit(Fallback(op, caller()))


def record_work(flops: int, own_flops: int, is_split: bool) -> None:
    if listeners:
        event = _split_work(flops, own_flops) if is_split else Work(flops, own_flops, False, caller())
        for listener in listeners:
            listener.add(event)


@lru_cache(maxsize=1024)
def _split_work(flops: int, own_flops: int) -> Work:
    """Nobody has to find work that was split, so the hot path is spared the look at the stack."""
    return Work(flops, own_flops, True, SourceLine("<unknown>", 0))

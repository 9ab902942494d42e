"""Totals by source line of what one rank computed and sent, in memory that does not grow with the run."""

import os
import resource
import sys
import time
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from types import FrameType
from typing import Any

from globalmode.comm.source_lines import SourceLine, is_machinery
from globalmode.comm.tracing import Collective, Event, Mapped, Refusal, Replay, Spread, Work
from globalmode.launch.tracebacks import COMMAND

MOST_SITES = 2000
"""Of each kind. Generated code can make new lines for ever; those past the limit share one entry."""
ELSEWHERE = SourceLine("<other lines>", 0)
_MOST_CALLERS = 4


@dataclass(slots=True)
class Site:
    """One kind of event at one line. `amount` is bytes for a collective and flops for arithmetic."""

    source: SourceLine
    name: str = ""
    detail: str = ""
    calls: int = 0
    amount: int = 0
    callers: list[SourceLine] = field(default_factory=list)
    """Lines of the user's own files that led there, innermost first."""

    @property
    def lines(self) -> list[SourceLine]:
        """The source, then its callers."""
        return [self.source, *(line for line in self.callers if line != self.source)]


Sites = dict[tuple[SourceLine, str], Site]


class Tally:
    """A `tracing.Listener` for a whole run."""

    def __init__(self) -> None:
        self.flops = self.own_flops = self.split_flops = 0
        self.own_unsplit_flops = 0
        self.collectives: Sites = {}
        self.fallbacks: Sites = {}
        self.unsplit: Sites = {}
        self.refusals: Sites = {}
        self.replays: dict[str, int] = {}
        self.spreads: dict[str, list[str]] = {}
        """By each model's class, the ways in which its work was cut."""
        self.cpu_seconds = 0.0
        self.peak_host_bytes = self.peak_device_bytes = 0
        self.items: list[int] = []
        """The first rank's count of the items of `gm.map` that each rank ran."""
        self.item_seconds: list[float] = []
        self.map_seconds = 0.0

    def add(self, event: Event) -> None:
        if isinstance(event, Work):
            self.flops += event.flops
            self.own_flops += event.own_flops
            if event.is_split:
                self.split_flops += event.flops
            else:
                self.own_unsplit_flops += event.own_flops
                _count(self.unsplit, event.source, "", "", event.own_flops)
        elif isinstance(event, Collective):
            _count(self.collectives, event.source, event.name, event.detail, event.bytes_sent)
        elif isinstance(event, Replay):
            self.replays[event.module] = self.replays.get(event.module, 0) + 1
        elif isinstance(event, Spread):
            ways = self.spreads.setdefault(event.module or "outside any module", [])
            ways += [event.how] * (event.how not in ways)
        elif isinstance(event, Mapped):
            self.map_seconds += event.seconds
            for rank, (count, seconds) in event.loads.items():
                for totals in self.items, self.item_seconds:
                    totals += [0] * (rank + 1 - len(totals))
                self.items[rank] += count
                self.item_seconds[rank] += seconds
        elif isinstance(event, Refusal):
            _count(self.refusals, event.source, event.module, event.reason, 0)
        else:
            _count(self.fallbacks, event.source, event.op, "", 0)

    @property
    def bytes_sent(self) -> int:
        return sum(site.amount for site in self.collectives.values())

    def measure(self) -> None:
        """Note what this process has used so far."""
        self.cpu_seconds = time.process_time()
        unit = 1 if sys.platform == "darwin" else 1024
        self.peak_host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        if (cuda := sys.modules.get("torch.cuda")) is not None and cuda.is_initialized():
            self.peak_device_bytes = cuda.max_memory_allocated()

    def to_json(self) -> dict[str, Any]:
        self.measure()
        sites = {name: list(map(asdict, getattr(self, name).values())) for name in _SITES}
        return vars(self) | sites

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Tally":
        tally = cls()
        vars(tally).update({name: value for name, value in fields.items() if name not in _SITES})
        for name in _SITES:
            for each in fields.get(name, []):
                lines = {
                    "source": SourceLine(*each["source"]),
                    "callers": [SourceLine(*c) for c in each["callers"]],
                }
                site = Site(**each | lines)
                getattr(tally, name)[site.source, site.name] = site
        return tally


_SITES = ("collectives", "fallbacks", "unsplit", "refusals")


def _count(sites: Sites, source: SourceLine, name: str, detail: str, amount: int) -> None:
    site = sites.get((source, name))
    if site is None:
        source = source if len(sites) < MOST_SITES else ELSEWHERE
        site = sites.setdefault((source, name), Site(source, name))
    site.calls += 1
    site.amount += amount
    # Looking at the stack on calls 1, 2, 4, 8... costs nothing and tends to find the busiest caller.
    if not site.calls & (site.calls - 1):
        site.detail, site.callers = detail, users_lines()


def users_lines() -> list[SourceLine]:
    """The innermost lines on the stack that are in the user's own files."""
    lines: list[SourceLine] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _MOST_CALLERS and frame.f_code.co_filename != COMMAND:
        if _is_users(frame.f_code.co_filename):
            lines.append(SourceLine(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


@lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return not (installed or file.startswith("<") or is_machinery(file))

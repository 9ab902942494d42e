"""The line that closes a run: what was split, what moved, and what to change if little was split."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from globalmode.comm.source_lines import SourceLine
from globalmode.launch.report.tally import Site, Sites, Tally

LITTLE = 0.5
"""If less than this share of the arithmetic was shared out, the summary says where the rest ran."""
IDLE = 0.25
"""A rank counts as idle if it does less than this part of an even share of the work that is not repeated."""
UNEVEN = 1.5
"""From this multiple of an even share on, the busiest rank keeps the others waiting."""


def summarize(tallies: Sequence[Tally]) -> str:
    busiest = f"The busiest rank did {percent(busiest_share(tallies))} of the arithmetic."
    has_work = any(tally.flops for tally in tallies)
    return " ".join(
        filter(None, [f"{figures(tallies)}.", busiest * has_work, mapped(tallies), advice(tallies)])
    )


def figures(tallies: Sequence[Tally]) -> str:
    fallbacks = merged(tally.fallbacks for tally in tallies)
    split = (
        f"{percent(split_fraction(tallies))} of the arithmetic split"
        if any(tally.flops or tally.items for tally in tallies)
        else "no arithmetic split"
    )
    if tallies[0].items and _total(tallies):
        split += " outside gm.map"
    moved = size(sum(tally.bytes_sent for tally in tallies))
    text = f"{plural(len(tallies), 'rank')}, {split}, {moved} moved, "
    if not fallbacks:
        return f"{text}no fallbacks"
    total, most = sum(site.calls for site in fallbacks), fallbacks[0]
    mostly = "mostly " * (len(fallbacks) > 1)
    return f"{text}{plural(total, 'fallback')} ({mostly}{most.name} at {short(most.source)})"


def mapped(tallies: Sequence[Tally]) -> str:
    """Items run as plain PyTorch, so their time is known but their arithmetic is not."""
    first = tallies[0]
    if not first.items:
        return ""
    counts = first.items + [0] * (len(tallies) - len(first.items))
    each = f"{min(counts):,} to {max(counts):,}" if min(counts) < max(counts) else f"{counts[0]:,}"
    busy = percent(sum(first.item_seconds) / (first.map_seconds * len(tallies)))
    return (
        f"gm.map ran {plural(sum(counts), 'item')} in {first.map_seconds:,.1f} s, {each} on each rank, "
        f"and kept the ranks {busy} busy."
    )


def advice(tallies: Sequence[Tally]) -> str:
    if len(tallies) == 1:
        return "One rank has nobody to share with: use -n 2 or more."
    if not any(tally.flops for tally in tallies):
        return (
            ""
            if tallies[0].items
            else (
                "No convolution, matmul or attention ran in global mode; if the script imports globalmode, "
                "it needs `with global_mode():` around its model, or gm.start()."
            )
        )
    if _repeated(tallies) > _total(tallies) * (1 - LITTLE):
        return _advice_on_repeated_work(tallies)
    return _advice_on_balance(tallies)


def _advice_on_repeated_work(tallies: Sequence[Tally]) -> str:
    most = merged(tally.unsplit for tally in tallies)[0]
    lines = [short(line) for line in most.callers or [most.source]]
    where = lines[0] + (f", called from {lines[-1]}" if len(lines) > 1 else "")
    fallbacks = merged(tally.fallbacks for tally in tallies)
    if cause := next((site.name for site in fallbacks if site.source == most.source), None):
        hint = f"{cause} at that line is a fallback, which runs whole"
    elif most.calls > 1:
        hint = (
            "if items come one at a time, gm.map(function, items) runs each on one rank, or pass them "
            "as one batch (either changes seeded draws, unless each item has a generator of its own)"
        )
    else:
        hint = "give it several rows if it has only one, or split its input with gm.to_global"
    who = "every rank repeated" if tallies[0].flops == tallies[-1].flops else "the leader alone did"
    return f"Little was split: {who} the work at {where} ({plural(most.calls, 'call')}); {hint}."


def _advice_on_balance(tallies: Sequence[Tally]) -> str:
    """Looks past what all ranks repeat, which keeps a rank busy and helps nobody."""
    has_stages = any(t.own_unsplit_flops < t.flops - t.split_flops for t in tallies)
    if has_stages and all(tally.own_flops for tally in tallies):
        return ""  # The script has chosen each model's ranks, and not for an even load.
    repeated = _repeated(tallies)
    loads = [t.own_flops - max(repeated - (_total(tallies) - t.flops), 0) for t in tallies]
    even = sum(loads) / len(loads)
    if idle := [str(rank) for rank, load in enumerate(loads) if load < IDLE * even]:
        names = f"Rank {idle[0]} was" if len(idle) == 1 else f"Ranks {', '.join(idle)} were"
        return (
            f"{names} idle for most of the work that was shared out; "
            f"use fewer ranks, or a larger batch if it has fewer than {len(loads)} rows."
        )
    if max(loads) > UNEVEN * even:
        return (
            f"Rank {loads.index(max(loads))} did {max(loads) / even:.1f} times an even share of the work "
            f"that was shared out; a batch divides evenly if its size is a multiple of {len(loads)}."
        )
    return ""


def split_fraction(tallies: Sequence[Tally]) -> float:
    if not _total(tallies):  # All that there was ran in `gm.map`, if anything did.
        return float(sum(map(bool, tallies[0].items)) > 1)
    return _witness(tallies).split_flops / _total(tallies)


def busiest_share(tallies: Sequence[Tally]) -> float:
    """The most that one rank computed, as a share of what one process would. It bounds the speed-up."""
    if not _total(tallies) and (seconds := tallies[0].item_seconds):
        return max(seconds) / sum(seconds)
    return max(tally.own_flops for tally in tallies) / (_total(tallies) or 1)


def _total(tallies: Sequence[Tally]) -> int:
    return _witness(tallies).flops


def _witness(tallies: Sequence[Tally]) -> Tally:
    """The first rank with any work. Followers miss what their leader does alone, and count its rehearsals."""
    return next((tally for tally in tallies if tally.flops), tallies[0])


def _repeated(tallies: Sequence[Tally]) -> int:
    """At least what every rank did, or a leader alone: the unsplit less the skipped."""
    unsplit = max(tally.flops - tally.split_flops for tally in tallies)
    return max(0, unsplit - sum(t.flops - t.split_flops - t.own_unsplit_flops for t in tallies))


def merged(per_rank: Iterable[Sites]) -> list[Site]:
    """All ranks' sites, costliest first. Amounts add up; calls do not, since every rank makes each."""
    sites: Sites = {}
    for each in per_rank:
        for key, site in each.items():
            total = sites.setdefault(key, replace(site, calls=0, amount=0))
            total.calls = max(total.calls, site.calls)
            total.amount += site.amount
    return sorted(sites.values(), key=lambda site: (-site.amount, -site.calls, site.source))


def short(source: SourceLine) -> str:
    """`file:line`, without the working folder or the path to site-packages."""
    file = re.sub(r".*/(site|dist)-packages/", "", source.file).removeprefix(os.getcwd() + os.sep)
    return f"{file}:{source.line}" if source.line else file


def percent(fraction: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(fraction * 100 + 1e-9)}%"


def size(amount: float, unit: str = "B") -> str:
    """
    >>> size(0), size(999), size(999_999), size(1_234_567, "FLOP")
    ('0 B', '999 B', '1 MB', '1.23 MFLOP')
    """
    for prefix in ("", "k", "M", "G", "T", "P"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} E{unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

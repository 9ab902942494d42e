"""The line that closes a run: what was split, what moved, and what to change if little was split."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from globalmode.comm.source import Source
from globalmode.launch.tally import Site, Sites, Tally

LITTLE = 0.5
"""Below this share of split arithmetic, the summary says where the rest ran."""


def summarize(tallies: Sequence[Tally]) -> str:
    return " ".join(filter(None, [f"{figures(tallies)}.", advice(tallies)]))


def figures(tallies: Sequence[Tally]) -> str:
    fallbacks = merged(tally.fallbacks for tally in tallies)
    split = (
        f"{percent(split_fraction(tallies))} of the arithmetic split"
        if any(tally.flops for tally in tallies)
        else "no arithmetic split"
    )
    moved = size(sum(tally.bytes_sent for tally in tallies))
    text = f"{plural(len(tallies), 'rank')}, {split}, {moved} moved, "
    if not fallbacks:
        return f"{text}no fallbacks"
    total, most = sum(site.calls for site in fallbacks), fallbacks[0]
    mostly = "mostly " * (len(fallbacks) > 1)
    return f"{text}{plural(total, 'fallback')} ({mostly}{most.name} at {short(most.source)})"


def advice(tallies: Sequence[Tally]) -> str:
    if len(tallies) == 1:
        return "One rank has nobody to share with: use -n 2 or more."
    if split_fraction(tallies) >= LITTLE:
        return ""
    unsplit = merged(tally.unsplit for tally in tallies)
    if not unsplit:
        return (
            "No convolution, matmul or attention ran in global mode, so every rank did the same work; "
            "a script that imports globalmode needs `with global_mode():` around its model."
        )
    most = unsplit[0]
    lines = [short(line) for line in most.callers or [most.source]]
    where = lines[0] + (f", called from {lines[-1]}" if len(lines) > 1 else "")
    if most.calls > 1:
        change = "pass the items as one batch instead of looping over them one at a time"
    else:
        change = "give it a batch of several rows"
    return (
        f"Little was split: every rank repeated the work at {where} ({plural(most.calls, 'call')}); "
        f"{change}, or split its input with gm.to_global."
    )


def split_fraction(tallies: Sequence[Tally]) -> float:
    flops = sum(tally.flops for tally in tallies)
    return sum(tally.split_flops for tally in tallies) / flops if flops else 0.0


def merged(per_rank: Iterable[Sites]) -> list[Site]:
    """All ranks' sites, costliest first. Amounts add up; calls do not, since every rank makes each."""
    sites: Sites = {}
    for each in per_rank:
        for key, site in each.items():
            total = sites.setdefault(key, replace(site, calls=0, amount=0))
            total.calls = max(total.calls, site.calls)
            total.amount += site.amount
    return sorted(sites.values(), key=lambda site: (-site.amount, -site.calls, site.source))


def short(source: Source) -> str:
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

"""How a call's work is spread over the ranks: the one place that weighs arithmetic against bytes and latency.

Callers list the ways that a call could be spread, and `decide` picks one.
"""

from collections.abc import Sequence
from typing import NamedTuple

CLOSE = 1.2
"""A way that sends less is taken, unless it gives the busiest rank this many times the work of another."""
TOLERABLE = 1.35
"""The same for a cut that a tensor has already, and for one that sends far less."""


class Way(NamedTuple):
    share: float
    """The busiest rank's part of the arithmetic."""
    slack: float = CLOSE
    collectives: int = 0
    nbytes: float = 0
    """What a rank sends to get there."""
    dim: int | None = None
    """Where the input is cut, or None if it stays as it lies."""
    groups: int = 1
    """If this is more than 1, it is the number of samples, and each is cut among ranks of its own."""


class _Price(NamedTuple):
    """What boxing costs, as the arithmetic that a rank could do in that time."""

    per_collective: float
    per_byte: float


# A core does about 50 GFLOP/s, and gloo takes 250 us for a collective and moves 1 GB/s.
_ON_CPU = _Price(1e7, 50)
# An estimate: 100 TFLOP/s, 100 us and 50 GB/s.
_ON_ACCELERATOR = _Price(1e10, 2000)


def decide(ways: Sequence[Way], flops: float | None, device_type: str) -> Way:
    """The first way that is about as well balanced as any, if it saves more time than it costs.

    The ways begin with leaving the call as it lies, and those that send less come first. Without `flops`, a
    better balance is worth any price.

    >>> ways = [Way(1), Way(1 / 4, collectives=10, dim=1)]
    >>> decide(ways, 1e9, "cpu").dim, decide(ways, 1e8, "cpu").dim
    (1, None)
    """
    best = min(way.share for way in ways)
    chosen = next(way for way in ways if way.share <= way.slack * best)
    price = _ON_CPU if device_type == "cpu" else _ON_ACCELERATOR
    cost = chosen.collectives * price.per_collective + chosen.nbytes * price.per_byte
    return chosen if flops is None or flops * (ways[0].share - chosen.share) > cost else ways[0]


def share(units: int, ranks: int) -> float:
    """The busiest rank's part of an even cut."""
    return -(-units // ranks) / units

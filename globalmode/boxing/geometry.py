"""Regions, and a layout seen as tiles, terms and replicas.

The split axes cut a tensor into *tiles*. The partial axes make each tile a sum of *terms*. The broadcast
axes give each term several *replicas*. A rank of the placement holds one replica of one term of one tile.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from globalmode.layouts import Layout, Placement, Region, balanced
from globalmode.sbp import Sbp


def volume(region: Region) -> int:
    return math.prod([stop - start for start, stop in region])


def intersection(a: Region, b: Region) -> Region:
    """It has no volume if the regions do not meet."""
    return tuple([(start := max(i, j), max(start, min(m, n))) for (i, m), (j, n) in zip(a, b)])


def cut(region: Region, most: int) -> list[Region]:
    """At most `most` slabs of nearly one size, along the outermost dimension that gives such slabs.

    >>> cut(((0, 4), (0, 9)), 2), cut(((0, 3), (0, 9)), 2)
    ([((0, 2), (0, 9)), ((2, 4), (0, 9))], [((0, 3), (0, 5)), ((0, 3), (5, 9))])
    """
    if most <= 1 or not region:
        return [region]
    sizes = [stop - start for start, stop in region]
    even = (dim for dim, size in enumerate(sizes) if size % most == 0 or size >= 8 * most)
    dim = next(even, sizes.index(max(sizes)))
    edges = list(accumulate(balanced(sizes[dim], min(most, sizes[dim])), initial=region[dim][0]))
    return [(*region[:dim], span, *region[dim + 1 :]) for span in pairwise(edges)]


class Seat(NamedTuple):
    """What one rank holds."""

    tile: int
    term: int
    replica: int


class Holdings:
    """Who holds what in a layout. Tiles are numbered row-major over the split dimensions."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.seats, self.holders = seating(layout.placement, layout.sbp)
        last = self.seats[layout.placement.flat[-1]]
        self.tiles, self.terms, self.replicas = last.tile + 1, last.term + 1, last.replica + 1
        self._spans = [list(pairwise(starts)) for starts in _starts(layout)]
        self.regions: list[Region] = list(product(*self._spans))

    def overlaps(self, region: Region) -> Iterator[tuple[int, Region]]:
        """Each tile that shares elements with `region`, and the shared part."""
        tiles: list[tuple[int, Region]] = [(0, ())]
        for spans, indices, (low, high) in zip(self._spans, self._ranges(region), region):
            shared = [(i, (max(low, spans[i][0]), min(high, spans[i][1]))) for i in indices]
            shared = [(i, span) for i, span in shared if span[0] < span[1]]
            tiles = [(n * len(spans) + i, (*part, span)) for n, part in tiles for i, span in shared]
        return iter(tiles)

    def count_overlaps(self, region: Region) -> int:
        """At least as many as `overlaps` gives, without listing them."""
        return math.prod(map(len, self._ranges(region)))

    def _ranges(self, region: Region) -> list[range]:
        return [
            range(bisect_right(starts, low) - 1, bisect_left(starts, high))
            for starts, (low, high) in zip(_starts(self.layout), region)
        ]


def _starts(layout: Layout) -> list[tuple[int, ...]]:
    return [layout.starts.get(dim, (0, size)) for dim, size in enumerate(layout.shape)]


@lru_cache(maxsize=128)
def seating(
    placement: Placement, sbp: tuple[Sbp, ...]
) -> tuple[dict[int, Seat], dict[tuple[int, int], list[int]]]:
    """Each rank's seat, and the replicas of each (tile, term)."""
    splits = sorted((entry.dim, axis) for axis, entry in enumerate(sbp) if entry.dim is not None)
    groups = [
        [axis for _, axis in splits],
        [axis for axis, entry in enumerate(sbp) if entry.kind == "partial_sum"],
        [axis for axis, entry in enumerate(sbp) if entry.kind == "broadcast"],
    ]
    seats: dict[int, Seat] = {}
    holders: dict[tuple[int, int], list[int]] = {}
    for rank, coordinate in zip(placement.flat, product(*map(range, placement.shape))):
        indices = [0, 0, 0]
        for group, axes in enumerate(groups):
            for axis in axes:
                indices[group] = indices[group] * placement.shape[axis] + coordinate[axis]
        seats[rank] = seat = Seat(*indices)
        holders.setdefault((seat.tile, seat.term), []).append(rank)
    return seats, holders

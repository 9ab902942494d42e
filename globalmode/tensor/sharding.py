"""A layout whose split may be block-cyclic."""

from functools import lru_cache
from typing import NamedTuple

from globalmode.comm import world
from globalmode.layouts import Layout, Placement
from globalmode.sbp import Sbp, broadcast


class Sharding(NamedTuple):
    """A layout whose one split dimension is made of `cycles` equal runs, each cut in the same places.

    Flattening [sequence, batch] with the batch split gives such a dimension, and every sequence-first
    linear layer does that. Treating it as a split keeps those layers free of traffic.

    A split that `is_stored` is that of a sharded weight, or of what comes from one alone: a view, a cast, its
    gradient, its optimizer state. It saves memory, and does not share out work (`engine/sharded_weights.py`).
    """

    layout: Layout
    cycles: int = 1
    is_stored: bool = False

    def stored(self, is_stored: bool = True) -> "Sharding":
        """The same pieces. Only a split can be stored."""
        return Sharding(self.layout, self.cycles, is_stored and bool(self.layout.cuts))

    def is_free_to(self, target: "Sharding") -> bool:
        """Whether each rank can make its piece of `target` from what it holds."""
        return self == target or self.layout.is_broadcast

    def summed(self) -> "Sharding":
        """The sharding once its partial sums are added up."""
        return self._replace(layout=unpartial(self.layout))


def everywhere(device_type: str, shape: tuple[int, ...]) -> Sharding:
    """The sharding of a plain tensor: whole on every rank of the world."""
    return Sharding(Layout.whole(all_ranks(device_type), shape))


def all_ranks(device_type: str, count: int | None = None) -> Placement:
    return _first_ranks(device_type, count or world.world_size())


@lru_cache(maxsize=16)
def _first_ranks(device_type: str, count: int) -> Placement:
    return Placement(device_type, range(count))


def unpartial(layout: Layout) -> Layout:
    """The layout with its partial sums summed."""
    sbp = tuple(broadcast if entry.kind == "partial_sum" else entry for entry in layout.sbp)
    return Layout(layout.placement, sbp, layout.shape, layout.extents)


@lru_cache(maxsize=1024)
def target_layout(placement: Placement, sbp: tuple[Sbp, ...], shape: tuple[int, ...]) -> Layout:
    """`Layout.of`, cached: splits are cut evenly."""
    return Layout.of(placement, sbp, shape)

"""A layout whose split may be block-cyclic, and moving a piece between two of them."""

from functools import lru_cache
from typing import NamedTuple

import torch

from globalmode.boxing import box
from globalmode.comm import world
from globalmode.layouts import Layout, Placement
from globalmode.sbp import broadcast, split


class Sharding(NamedTuple):
    """A layout whose one split dimension is made of `cycles` equal blocks, each cut in the same places.

    Flattening [sequence, batch] with the batch split gives such a dimension, and every sequence-first
    linear layer does that. Treating it as a split keeps those layers free of traffic.
    """

    layout: Layout
    cycles: int = 1

    def is_free_to(self, target: "Sharding") -> bool:
        """Whether each rank can make its piece of `target` from what it holds."""
        return self == target or self.layout.is_broadcast


def move(piece: torch.Tensor, source: Sharding, target: Sharding) -> torch.Tensor:
    """This rank's piece in another sharding. The result may share memory with `piece`."""
    if source == target:
        return piece
    layout = source.layout
    if source.cycles > 1:
        _, unrolled = _unrolled(source)
        gathered = Layout.whole(layout.placement, unrolled.shape)
        piece = box(piece.reshape(unrolled.piece_shape(world.rank())), unrolled, gathered)
        layout = Layout.whole(layout.placement, layout.shape)
        piece = piece.reshape(layout.piece_shape(world.rank()))
    if target.cycles == 1:
        return box(piece, layout, target.layout)
    placement = target.layout.placement
    piece = box(piece, layout, Layout.whole(placement, layout.shape))
    dim, unrolled = _unrolled(target)
    if world.rank() in placement:
        piece = piece.unflatten(dim, (target.cycles, -1))
    piece = box(piece, Layout.whole(placement, unrolled.shape), unrolled)
    return piece.reshape(target.layout.piece_shape(world.rank()))


def everywhere(device_type: str, shape: tuple[int, ...]) -> Sharding:
    """The sharding of a plain tensor: whole on every rank of the world."""
    return Sharding(Layout.whole(all_ranks(device_type), shape))


def all_ranks(device_type: str) -> Placement:
    return _first_ranks(device_type, world.world_size())


@lru_cache(maxsize=16)
def _first_ranks(device_type: str, count: int) -> Placement:
    return Placement(device_type, range(count))


def unpartial(layout: Layout) -> Layout:
    """The layout with its partial sums summed."""
    sbp = tuple(broadcast if entry.kind == "partial_sum" else entry for entry in layout.sbp)
    return Layout(layout.placement, sbp, layout.shape, layout.extents)


@lru_cache(maxsize=256)
def _unrolled(sharding: Sharding) -> tuple[int, Layout]:
    """The cyclic dimension, and the ordinary layout in which its blocks are a dimension of their own."""
    layout, cycles = sharding
    ((dim, extents),) = layout.cuts.items()
    shape = (*layout.shape[:dim], cycles, layout.shape[dim] // cycles, *layout.shape[dim + 1 :])
    sbp = [split(dim + 1) if entry.dim == dim else entry for entry in layout.sbp]
    return dim, Layout.of(layout.placement, sbp, shape, {dim + 1: [extent // cycles for extent in extents]})

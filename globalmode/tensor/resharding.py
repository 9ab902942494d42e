"""Boxing between two shardings. `boxing` knows layouts only, so a block-cyclic split is unrolled for it."""

from functools import lru_cache

import torch

from globalmode.boxing import box
from globalmode.comm import world
from globalmode.layouts import Layout
from globalmode.sbp import split
from globalmode.tensor.sharding import Sharding


def reshard(piece: torch.Tensor, source: Sharding, target: Sharding) -> torch.Tensor:
    """This rank's piece in another sharding. The result may share memory with `piece`."""
    if source == target or source[:2] == target[:2]:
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


@lru_cache(maxsize=256)
def _unrolled(sharding: Sharding) -> tuple[int, Layout]:
    """The cyclic dimension, and the ordinary layout in which its cycles are a dimension of their own."""
    layout, cycles = sharding.layout, sharding.cycles
    ((dim, extents),) = layout.cuts.items()
    shape = (*layout.shape[:dim], cycles, layout.shape[dim] // cycles, *layout.shape[dim + 1 :])
    sbp = [split(dim + 1) if entry.dim == dim else entry for entry in layout.sbp]
    return dim, Layout.of(layout.placement, sbp, shape, {dim + 1: [extent // cycles for extent in extents]})

"""Boxing as an op in a rank's graph.

A backend may reorder ops, and drop those whose results this rank does not use, but every rank has to make
the same collectives in the same order. So each one takes a token from the one before.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from globalmode.boxing import executor
from globalmode.comm import world
from globalmode.layouts import Layout

# Named by content, since a backend may take the graph from a cache that another process filled.
_ROUTES: dict[str, tuple[Layout, Layout]] = {}


def token() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("globalmode::box", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _box(
    after: Tensor, piece: Tensor, route: str, shape: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    result = executor.box(piece, *_ROUTES[route])
    if (
        result.untyped_storage() is piece.untyped_storage()
        or result.storage_offset()
        or not result.is_contiguous()
    ):
        result = result.clone(memory_format=torch.contiguous_format)
    return token(), result


@_box.register_fake
def _(
    after: Tensor, piece: Tensor, route: str, shape: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(after), piece.new_empty(shape, device=device)


@dataclass
class Chain:
    token: Tensor

    def box(self, piece: Tensor, source: Layout, target: Layout) -> Tensor:
        route = f"{source} {source.cuts} -> {target} {target.cuts}"
        _ROUTES[route] = source, target
        shape, device = target.piece_shape(world.rank()), world.local_device(target.placement.type)
        self.token, result = _box(self.token, piece, route, shape, device)
        return result  # type: ignore[no-any-return]


@contextmanager
def recording(first: Tensor) -> Iterator[Chain]:
    """While this lasts, boxing a fake piece is recorded as an op, unless it only takes a slice."""
    chain = Chain(first)
    executor.on_fake_piece = chain.box
    try:
        yield chain
    finally:
        executor.on_fake_piece = None

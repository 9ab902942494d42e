"""Halos: the rows of its neighbours' pieces that a rank needs for a sliding window, and the way back."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from globalmode.boxing.device_copies import moved
from globalmode.comm import tracing, transport, world
from globalmode.comm.link import as_bytes
from globalmode.layouts import Layout

Span = tuple[int, int]
"""A start and a stop along the split dimension."""


class _Overlap(NamedTuple):
    """Rows that lie in one rank's piece and in another's block. Each has them from its own `start` on."""

    peer: int
    start: int
    length: int


class Halos:
    """Each piece along `dim` has a *block*: the `spans` of rows that it needs, which may reach past the ends.

    Every rank of the world calls the methods. Only ranks whose rows overlap send each other any.
    """

    def __init__(self, layout: Layout, dim: int, spans: Sequence[Span]) -> None:
        self.layout, self.dim = layout, dim
        starts, coordinate = layout.starts[dim], layout.placement.coordinate(world.rank())
        self._detail, self._spans = str(layout), f"cut at {starts}, for the rows {spans}"

        def reach_at_most(pieces: int) -> bool:
            return all(
                max(start, 0) >= starts[max(index - pieces, 0)]
                and min(stop, starts[-1]) <= starts[min(index + 1 + pieces, len(spans))]
                for index, (start, stop) in enumerate(spans)
                if start < stop
            )

        flat, axes = layout.placement.flat, layout.axes(dim)
        is_in_order = flat == tuple(range(flat[0], flat[0] + len(flat)))
        is_innermost = axes == tuple(range(axes[0], layout.placement.ndim))
        self.is_local, self._are_neighbours = (
            reach_at_most(0),
            reach_at_most(1) and is_in_order and is_innermost,
        )
        self.span: Span = (0, 0)
        self._in_piece: list[_Overlap] = []
        self._in_block: list[_Overlap] = []
        if coordinate is not None:
            own = layout.piece_index(dim, coordinate)
            self.span = spans[own]
            for peer, index in self._line(coordinate):
                self._in_piece += _overlap(peer, (starts[own], starts[own + 1]), spans[index])
                self._in_block += _overlap(peer, self.span, (starts[index], starts[index + 1]))

    def _line(self, own: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The ranks whose pieces differ from this one's only along `dim`, each with its piece's index."""
        layout, axes = self.layout, self.layout.axes(self.dim)
        for rank in layout.placement.flat:
            other = layout.placement.coordinate(rank)
            assert other is not None
            if all(a == b or axis in axes for axis, (a, b) in enumerate(zip(own, other))):
                yield rank, layout.piece_index(self.dim, other)

    def block(self, piece: Tensor) -> Tensor:
        """This rank's block, not to be written to."""
        return self.rows(piece, self.fetch(piece)(), 0, self.span[1] - self.span[0])

    def fetch(self, piece: Tensor) -> Callable[[], list[Tensor]]:
        """Send the halos off. The result waits for the parts of this rank's block, and must be called."""
        return self._exchange("halo", piece, self._in_piece, self._in_block)

    def rows(self, piece: Tensor, parts: Sequence[Tensor], start: int, stop: int) -> Tensor:
        """Some rows of this rank's block, with zeros past the tensor's ends, not to be written to."""
        found = [
            (low - start, part.narrow(self.dim, low - rows.start, high - low))
            for rows, part in zip(self._in_block, parts)
            if (low := max(rows.start, start)) < (high := min(rows.start + rows.length, stop))
        ]
        if start == stop or (len(found) == 1 and found[0][1].shape[self.dim] == stop - start):
            return found[0][1] if found else piece.new_empty(0)
        block = _like(piece, self.dim, stop - start)
        first = min((at for at, _ in found), default=0)
        last = first + sum(part.shape[self.dim] for _, part in found)
        for at, length in (0, first), (last, stop - start - last):
            if length:
                block.narrow(self.dim, at, length).zero_()
        for at, part in found:
            block.narrow(self.dim, at, part.shape[self.dim]).copy_(part)
        return block

    def add_up(self, block: Tensor, piece: Tensor) -> Tensor:
        """The derivative of `block`: fill `piece` with the sum of what all blocks have for its rows."""
        parts = self._exchange("halo_sum", block, self._in_block, self._in_piece, piece)()
        piece.zero_()
        for rows, part in zip(self._in_piece, parts):
            piece.narrow(self.dim, rows.start, rows.length).add_(part)
        return piece

    def _exchange(
        self,
        name: str,
        data: Tensor,
        out: list[_Overlap],
        into: list[_Overlap],
        pattern: Tensor | None = None,
    ) -> Callable[[], list[Tensor]]:
        """A way to wait for a tensor for each of `into`, given that `data` has the rows of `out`."""
        parts = {rows.peer: data.narrow(self.dim, rows.start, rows.length) for rows in out}
        if self.is_local:
            return lambda: [parts[rows.peer] for rows in into]
        kind, own = self.layout.placement.type, world.rank()
        wire, shape = transport.carries(kind, kind), list((data if pattern is None else pattern).shape)
        sends = {
            peer: [as_bytes(moved(part.contiguous(), wire))] for peer, part in parts.items() if peer != own
        }
        inboxes = {}
        for rows in into:
            shape[self.dim] = rows.length
            if rows.peer != own:
                inboxes[rows.peer] = torch.empty(shape, dtype=data.dtype, device=world.local_device(wire))
        receives = {peer: [as_bytes(inbox)] for peer, inbox in inboxes.items()}
        detail = str(data.dtype).removeprefix("torch.") + self._detail
        options = {"may_wait": wire != kind, "are_neighbours": self._are_neighbours}
        swap = transport.Swap(f"{name} of {detail}, {self._spans}", sends, receives, wire=wire, **options)
        tracing.record_collective(name, detail, sum(len(parcel) for (parcel,) in sends.values()))

        def wait() -> list[Tensor]:
            swap.wait()
            return [parts[own] if rows.peer == own else moved(inboxes[rows.peer], kind) for rows in into]

        return wait


halos_for = lru_cache(maxsize=1024)(Halos)


def _overlap(peer: int, own: Span, other: Span) -> list[_Overlap]:
    start, stop = max(own[0], other[0]), min(own[1], other[1])
    return [_Overlap(peer, start - own[0], stop - start)] if start < stop else []


def _like(piece: Tensor, dim: int, length: int) -> Tensor:
    """With the piece's order in memory, which picks the kernel."""
    shape = [*piece.shape[:dim], length, *piece.shape[dim + 1 :]]
    order = sorted(range(piece.ndim), key=piece.stride, reverse=True)
    return torch.empty_permuted(shape, order, dtype=piece.dtype, device=piece.device)

"""Carrying out this rank's share of a plan."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from globalmode import _torch
from globalmode.boxing.devices import moved
from globalmode.boxing.geometry import volume
from globalmode.boxing.memory import with_huge_pages
from globalmode.boxing.planner import Step, plan
from globalmode.comm import tracing, transport, world
from globalmode.comm.link import as_bytes
from globalmode.errors import LayoutError
from globalmode.layouts import Box, Layout

_Window = tuple[tuple[int, int, int], ...]
"""A region within a piece, as the arguments of `narrow` for each dimension that it does not span."""

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class _Build(NamedTuple):
    into: _Window
    sources: tuple[int | _Window, ...]
    """Each a peer, or a window on this rank's own piece."""


class _Stage(NamedTuple):
    """A step, as one rank runs it."""

    name: str
    sends: list[tuple[_Window, list[int]]]
    builds: list[_Build]
    elements_sent: int
    elements_built: int


on_fake_piece: Callable[[torch.Tensor, Layout, Layout], torch.Tensor] | None = None
"""Stands in for `box` while a graph is recorded for torch.compile."""


def box(piece: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """This rank's piece of `target`, given its piece of `source`. Every rank of the world calls this.

    The result may be `piece` or a view of it, and has shape (0,) outside the target. Not differentiable.
    """
    program = _program(source, target, world.rank())
    with _torch.no_torch_function():
        if program.source_shape is not None and piece.shape != program.source_shape:
            raise LayoutError(
                f"rank {world.rank()} holds a piece of shape {list(piece.shape)}, "
                f"but its piece of {source} has shape {list(program.source_shape)}."
            )
        if on_fake_piece and (program.view is None or program.changes_device) and _torch.is_fake(piece):
            return on_fake_piece(piece, source, target)
        if piece.requires_grad and (program.view is None or program.changes_device):
            piece = piece.detach()
        if program.view is not None:
            result = _narrowed(piece, program.view)
        elif program.is_local:
            result = program.assemble(piece)
        else:
            return program.communicate(piece)
        return moved(result, target.placement.type) if program.changes_device else result


class _Program:
    """A plan, worked out for one rank in the coordinates of its pieces."""

    def __init__(self, source: Layout, target: Layout, rank: int) -> None:
        whole = plan(source, target)
        have, want = source.box(rank), target.box(rank)
        self.is_local = whole.is_local
        self.types = source.placement.type, target.placement.type
        self.changes_device = self.types[0] != self.types[1]
        self.source_shape = None if have is None else source.piece_shape(rank)
        self.shape = target.piece_shape(rank)
        self.detail = f"{_described(source)} -> {_described(target)}"
        self.stages = [
            _stage(step, rank, have if index == 0 else want, want) for index, step in enumerate(whole.steps)
        ]
        builds = [build for stage in self.stages for build in stage.builds]
        own = [window for build in builds for window in build.sources if not isinstance(window, int)]
        self.reads_piece = bool(own or self.stages[0].sends)
        self.has_gaps = sum(stage.elements_built for stage in self.stages) < math.prod(self.shape)
        self.kept = own[0] if own and builds == [_Build((), (own[0],))] else None
        """The window on the piece that is the whole result, if there is one."""
        if self.is_local and have is not None and have == want and not builds and not self.has_gaps:
            self.kept = ()  # An empty piece.
        self.view = self.kept if self.is_local else None

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        """The result of a local plan that is no view of the piece."""
        # Zeros are written, never multiplied in, so that infinities and NaNs stay where they are.
        result = _empty(piece, self.shape).zero_()
        for into, (window,) in self.stages[0].builds:
            assert not isinstance(window, int)
            _narrowed(result, into).copy_(_narrowed(piece, window))
        return result

    def communicate(self, piece: torch.Tensor) -> torch.Tensor:
        wire = transport.carries(*self.types)
        is_staged = self.types[0] != wire
        data = piece
        if is_staged:
            data = moved(piece, wire) if self.reads_piece else torch.empty(0, dtype=piece.dtype)
        if self.kept is None:
            result = _empty(data, self.shape)
            if self.has_gaps:
                result.zero_()
        else:
            result = _narrowed(data, self.kept)
        detail = str(piece.dtype).removeprefix("torch.") + self.detail
        for stage in self.stages:
            _run(stage if self.kept is None else stage._replace(builds=[]), data, result, detail, is_staged)
            data = result
        if self.kept is not None and not self.changes_device:
            return _narrowed(piece, self.kept)
        return result if self.types[1] == wire else moved(result, self.types[1])


_program = lru_cache(maxsize=1024)(_Program)


def _stage(step: Step, rank: int, have: Box | None, want: Box | None) -> _Stage:
    moves = step.moves(rank)
    # A region that goes to several peers in a row is packed once.
    sends: list[tuple[_Window, list[int]]] = []
    last = None
    for peer, region in moves.sends:
        if region != last:
            sends.append((_window(region, have), []))
        sends[-1][1].append(peer)
        last = region
    builds = [
        _Build(_window(region, want), tuple(_window(region, have) if s == rank else s for s in sources))
        for region, sources in moves.builds
    ]
    sent, built = (sum(volume(move.region) for move in group) for group in (moves.sends, moves.builds))
    return _Stage(step.name, sends, builds, sent, built)


def _run(stage: _Stage, data: torch.Tensor, result: torch.Tensor, detail: str, is_staged: bool) -> None:
    """Send windows of `data`, and build windows of `result`."""
    sends, receives = defaultdict(list), defaultdict(list)
    for window, peers in stage.sends:
        part = _narrowed(data, window)
        if not part.is_contiguous() or part.is_conj() or part.is_neg():
            part = _empty(part, part.shape).copy_(part)
        parcel = as_bytes(part)
        for peer in peers:
            sends[peer].append(parcel)
    sums = []
    for window, sources in stage.builds:
        into = _narrowed(result, window)
        is_free = into.is_contiguous()
        terms = []
        for source in sources:
            if isinstance(source, int):
                terms.append(into if is_free else _empty(into, into.shape))
                receives[source].append(as_bytes(terms[-1]))
                is_free = False
            else:
                terms.append(_narrowed(data, source))
        sums.append((into, terms))
    wire = "cpu" if result.is_cpu else result.device.type
    transport.exchange(f"{stage.name} of {detail}", sends, receives, wire=wire, may_wait=is_staged)
    tracing.record_collective(stage.name, detail, stage.elements_sent * result.element_size())
    for into, terms in sums:
        if len(terms) > 1:
            _add(into, terms)
        elif terms[0] is not into:
            into.copy_(terms[0])


def _add(into: torch.Tensor, terms: Sequence[torch.Tensor]) -> None:
    """Sum in the order given. Only one of the first two terms may be `into` itself."""
    dtype = into.dtype
    if dtype in _SIGNED:  # torch cannot add these, and two's complement gives the same bits.
        into, terms = into.view(_SIGNED[dtype]), [term.view(_SIGNED[dtype]) for term in terms]
    if dtype.is_floating_point and (dtype.itemsize == 1 or (dtype.itemsize == 2 and len(terms) > 2)):
        total = terms[0].float()  # Round once, as one process's kernel would.
        for term in terms[1:]:
            total.add_(term.float())
        into.copy_(total)
        return
    torch.add(terms[0], terms[1], out=into)
    for term in terms[2:]:
        into.add_(term)


def _empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return with_huge_pages(like.new_empty(shape))


def _window(region: Box, piece: Box | None) -> _Window:
    assert piece is not None
    spans = enumerate(zip(region, piece))
    return tuple(
        [(dim, span[0] - whole[0], span[1] - span[0]) for dim, (span, whole) in spans if span != whole]
    )


def _narrowed(tensor: torch.Tensor, window: _Window) -> torch.Tensor:
    for dim, start, length in window:
        tensor = tensor.narrow(dim, start, length)
    return tensor


def _described(layout: Layout) -> str:
    """The layout in full, since ranks compare this text."""
    if layout == Layout.of(layout.placement, layout.sbp, layout.shape):
        return str(layout)
    return f"{layout} in pieces of {', '.join(str(list(extents)) for extents in layout.cuts.values())}"

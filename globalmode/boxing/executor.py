"""Carrying out this rank's share of a plan."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from globalmode import _torch
from globalmode.boxing.device_copies import moved
from globalmode.boxing.geometry import volume
from globalmode.boxing.memory import with_huge_pages
from globalmode.boxing.planner import Step, plan
from globalmode.comm import tracing, transport, world
from globalmode.comm.link import as_bytes
from globalmode.errors import LayoutError
from globalmode.layouts import Layout, Region

_Slices = tuple[tuple[int, int, int], ...]
"""A region within a piece, as the arguments of `narrow` for each dimension that it does not span."""

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class _LocalBuild(NamedTuple):
    into: _Slices
    sources: tuple[int | _Slices, ...]
    """Each a peer, or a region of this rank's own piece."""


class _RankStep(NamedTuple):
    """A step, as one rank runs it."""

    name: str
    sends: list[tuple[_Slices, list[int]]]
    builds: list[_LocalBuild]
    elements_sent: int
    elements_built: int
    elements_whole: int


on_fake_piece: Callable[[torch.Tensor, Layout, Layout], torch.Tensor] | None = None
"""Stands in for `box` while a graph is recorded for torch.compile."""


def box(piece: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """This rank's piece of `target`, given its piece of `source`. Every rank of the world calls this.

    The result may be `piece` or a view of it, and has shape (0,) outside the target. Not differentiable.
    """
    own = _rank_plan(source, target, world.rank())
    with _torch.no_torch_function():
        if own.source_shape is not None and piece.shape != own.source_shape:
            raise LayoutError(
                f"rank {world.rank()} holds a piece of shape {list(piece.shape)}, "
                f"but its piece of {source} has shape {list(own.source_shape)}."
            )
        if on_fake_piece and (own.view is None or own.changes_device) and _torch.is_fake(piece):
            return on_fake_piece(piece, source, target)
        if piece.requires_grad and (own.view is None or own.changes_device):
            piece = piece.detach()
        if own.view is not None:
            result = _narrowed(piece, own.view)
        elif own.is_local:
            result = own.assemble(piece)
        else:
            return own.communicate(piece)
        return moved(result, target.placement.type) if own.changes_device else result


class _RankPlan:
    """A plan, worked out for one rank in the coordinates of its pieces."""

    def __init__(self, source: Layout, target: Layout, rank: int) -> None:
        overall = plan(source, target)
        have, want = source.region(rank), target.region(rank)
        self.is_local = overall.is_local
        self.types = source.placement.type, target.placement.type
        self.changes_device = self.types[0] != self.types[1]
        self.source_shape = None if have is None else source.piece_shape(rank)
        self.shape = target.piece_shape(rank)
        self.detail = f"{_described(source)} -> {_described(target)}"
        self.steps = [
            _rank_step(step, rank, have if index == 0 else want, want, math.prod(source.shape))
            for index, step in enumerate(overall.steps)
        ]
        builds = [build for step in self.steps for build in step.builds]
        own = [slices for build in builds for slices in build.sources if not isinstance(slices, int)]
        self.reads_piece = bool(own or self.steps[0].sends)
        self.has_gaps = sum(step.elements_built for step in self.steps) < math.prod(self.shape)
        self.kept = own[0] if own and builds == [_LocalBuild((), (own[0],))] else None
        """The region of the piece that is the whole result, if there is one."""
        if self.is_local and have is not None and have == want and not builds and not self.has_gaps:
            self.kept = ()  # An empty piece.
        self.view = self.kept if self.is_local else None

    def assemble(self, piece: torch.Tensor) -> torch.Tensor:
        """The result of a local plan that is no view of the piece."""
        # Zeros are written, never multiplied in, so that infinities and NaNs stay where they are.
        result = _blank(_empty(piece, self.shape))
        for into, (slices,) in self.steps[0].builds:
            assert not isinstance(slices, int)
            _narrowed(result, into).copy_(_narrowed(piece, slices))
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
                _blank(result)
        else:
            result = _narrowed(data, self.kept)
        detail = str(piece.dtype).removeprefix("torch.") + self.detail
        for step in self.steps:
            _run(step if self.kept is None else step._replace(builds=[]), data, result, detail, is_staged)
            data = result
        if self.kept is not None and not self.changes_device:
            return _narrowed(piece, self.kept)
        return result if self.types[1] == wire else moved(result, self.types[1])


_rank_plan = lru_cache(maxsize=1024)(_RankPlan)


def _rank_step(step: Step, rank: int, have: Region | None, want: Region | None, elements: int) -> _RankStep:
    moves = step.moves(rank)
    # A region that goes to several peers in a row is packed once.
    sends: list[tuple[_Slices, list[int]]] = []
    last = None
    for peer, region in moves.sends:
        if region != last:
            sends.append((_slices(region, have), []))
        sends[-1][1].append(peer)
        last = region
    builds = [
        _LocalBuild(_slices(region, want), tuple(_slices(region, have) if s == rank else s for s in sources))
        for region, sources in moves.builds
    ]
    sent, built = (sum(volume(move.region) for move in group) for group in (moves.sends, moves.builds))
    return _RankStep(step.name, sends, builds, sent, built, elements)


def _run(step: _RankStep, data: torch.Tensor, result: torch.Tensor, detail: str, is_staged: bool) -> None:
    """Send regions of `data`, and build regions of `result`."""
    sends, receives = defaultdict(list), defaultdict(list)
    for slices, peers in step.sends:
        part = _narrowed(data, slices)
        if not part.is_contiguous() or part.is_conj() or part.is_neg():
            part = _empty(part, part.shape).copy_(part)
        parcel = as_bytes(part)
        for peer in peers:
            sends[peer].append(parcel)
    sums = []
    for slices, sources in step.builds:
        into = _narrowed(result, slices)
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
    doing, size = f"{step.name} of {detail}", step.elements_whole * result.element_size()
    transport.exchange(doing, sends, receives, wire=wire, may_wait=is_staged, whole_bytes=size)
    tracing.record_collective(step.name, detail, step.elements_sent * result.element_size())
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
    if dtype.is_complex:  # torch multiplies the second term by 1 + 0j, which changes zeros and infinities.
        into, terms = torch.view_as_real(into), [torch.view_as_real(term.resolve_conj()) for term in terms]
    if dtype.is_floating_point and (dtype.itemsize == 1 or (dtype.itemsize == 2 and len(terms) > 2)):
        total = terms[0].float()  # Round once, as one process's kernel would.
        for term in terms[1:]:
            total.add_(term.float())
        into.copy_(total)
        return
    torch.add(terms[0], terms[1], out=into)
    for term in terms[2:]:
        into.add_(term)


def _blank(term: torch.Tensor) -> torch.Tensor:
    """Fill a term with what changes no sum. For floats that is -0.0, since -0.0 + 0.0 is 0.0."""
    if term.is_complex():
        return term.fill_(complex(-0.0, -0.0))
    return term.fill_(-0.0) if term.is_floating_point() else term.zero_()


def _empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return with_huge_pages(like.new_empty(shape))


def _slices(region: Region, piece: Region | None) -> _Slices:
    assert piece is not None
    spans = enumerate(zip(region, piece))
    return tuple(
        [(dim, span[0] - whole[0], span[1] - span[0]) for dim, (span, whole) in spans if span != whole]
    )


def _narrowed(tensor: torch.Tensor, slices: _Slices) -> torch.Tensor:
    for dim, start, length in slices:
        tensor = tensor.narrow(dim, start, length)
    return tensor


def _described(layout: Layout) -> str:
    """The layout in full, since ranks compare this text."""
    if layout == Layout.of(layout.placement, layout.sbp, layout.shape):
        return str(layout)
    return f"{layout} in pieces of {', '.join(str(list(extents)) for extents in layout.cuts.values())}"

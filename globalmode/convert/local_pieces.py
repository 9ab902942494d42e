"""`from_local` and `to_local`: between a global tensor and each rank's piece."""

import itertools
from typing import NamedTuple, TypeVar

import torch

from globalmode import _torch
from globalmode.comm import startup, world
from globalmode.comm.agreement.checksums import Sketch, Sketches, checksum
from globalmode.comm.source_lines import caller
from globalmode.containers import map_tensors, named_leaves
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.engine import commands
from globalmode.errors import LayoutError, RankMismatchError
from globalmode.layouts import Layout, Placement, naming, sbp_tuple
from globalmode.sbp import Sbp, broadcast
from globalmode.tensor.spec import can_be_global, describe
from globalmode.tensor.validation import checked

T = TypeVar("T")
Fingerprint = int | Sketch | None


class _PieceInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    fingerprint: Fingerprint


def from_local(piece: torch.Tensor | None, placement: Placement, sbp: object) -> GlobalTensor:
    """A global tensor made of each rank's piece. Pieces may be uneven or empty. Differentiable.

    Along a broadcast axis the pieces must be equal. What a rank outside the placement passes is ignored.
    """
    world.require_every_rank("from_local")
    with naming("from_local"), _torch.no_torch_function():
        entries = sbp_tuple(sbp, checked(placement))
        startup.start()
        own = _described(piece, placement, entries)
        commands.compare(f"from_local() as {entries} on {placement}")
        everyone = commands.exchange(own)
        facts = {rank: everyone[rank] for rank in placement.flat}
        for rank, fact in facts.items():
            if isinstance(fact, str):
                raise LayoutError(
                    f"from_local() takes this rank's piece as a plain dense tensor, "
                    f"but rank {rank} passed {fact}"
                )
        layout = _joined({rank: fact[:2] for rank, fact in facts.items()}, placement, entries)
        compare_replicas("from_local", {rank: fact.fingerprint for rank, fact in facts.items()}, layout)
        dtype, requires_grad = facts[placement.flat[0]].dtype, any(f.requires_grad for f in facts.values())
        if piece is None or isinstance(own, str) or piece.dtype != dtype:
            piece = torch.empty(0, dtype=dtype)
        if piece.requires_grad != requires_grad:  # every rank has to take part in the backward pass
            piece = piece.detach().requires_grad_(requires_grad)
        return redistribute.from_piece(piece, layout)


def to_local(value: T, *, copy: bool = False) -> T:
    """This rank's piece of each global tensor, also inside containers. Other values pass through."""
    if isinstance(value, torch.nn.Module):
        raise TypeError(
            f"to_local() takes tensors and containers of them, not a {type(value).__name__}. Pass its "
            "state_dict(), or use gm.gather() of that for the whole weights."
        )
    spread = {id(leaf): leaf for _, leaf in named_leaves(value) if isinstance(leaf, GlobalTensor)}
    pieces = {key: tensor.to_local(copy=copy) for key, tensor in spread.items()}
    return map_tensors(lambda tensor: pieces.get(id(tensor), tensor), value)  # type: ignore[no-any-return]


def _described(piece: object, placement: Placement, sbp: tuple[Sbp, ...]) -> _PieceInfo | str:
    """What the other ranks have to know of this one's piece, or what is wrong with it."""
    if isinstance(piece, GlobalTensor):
        return "a GlobalTensor. Inside global_mode, make the piece under `with global_mode(False):`."
    if not isinstance(piece, torch.Tensor):
        return f"a {type(piece).__name__}. Make it a tensor, with no rows if this rank has none."
    if not can_be_global(piece):
        return "a sparse, quantized, nested, meta or lazy one. Such tensors mix with global ones as they are."
    return _PieceInfo(
        tuple(piece.shape), piece.dtype, piece.requires_grad, fingerprint(piece, placement, sbp)
    )


def has_replicas(placement: Placement, sbp: tuple[Sbp, ...]) -> bool:
    return any(entry == broadcast and size > 1 for entry, size in zip(sbp, placement.shape))


def fingerprint(piece: torch.Tensor, placement: Placement, sbp: tuple[Sbp, ...]) -> Fingerprint:
    """The piece's `summary`, if other ranks should hold the same."""
    if not has_replicas(placement, sbp) or world.rank() not in placement:
        return None
    return summary(piece, is_exact=placement.type == "cpu")


def summary(piece: torch.Tensor, *, is_exact: bool) -> Fingerprint:
    """A few numbers that stand for the values. It waits for an accelerator."""
    if not piece.numel():
        return None
    if is_exact:
        return checksum(piece.detach().cpu())
    sketches = Sketches()
    sketches.add(piece.detach(), "a piece", caller())
    sketches.advance(may_wait=True)
    return sketches.ready[0][0]


def are_alike(ours: Fingerprint, theirs: Fingerprint) -> bool:
    return ours == theirs or (
        isinstance(ours, Sketch) and isinstance(theirs, Sketch) and ours.is_close(theirs)
    )


def compare_replicas(function: str, fingerprints: dict[int, Fingerprint], layout: Layout) -> None:
    """Raise unless the ranks that differ only along broadcast axes hold the same values."""
    holders: dict[tuple[int, ...], int] = {}
    for rank in layout.placement.flat:
        place = zip(layout.placement.coordinate(rank) or (), layout.sbp)
        first = holders.setdefault(tuple(index for index, entry in place if entry != broadcast), rank)
        if rank != first and not are_alike(fingerprints[first], fingerprints[rank]):
            raise RankMismatchError(
                f"{function}() got different values on ranks {first} and {rank}, which must hold the same "
                f"piece of {layout}. Use gm.to_global() to take the first rank's value, or another sbp to "
                "join or sum the pieces."
            )


def _joined(
    facts: dict[int, tuple[tuple[int, ...], torch.dtype]], placement: Placement, sbp: tuple[Sbp, ...]
) -> Layout:
    """The layout that has these pieces."""
    first_shape, first_dtype = facts[placement.flat[0]]
    even = Layout.of(placement, sbp, first_shape)
    extents: dict[int, list[int]] = {dim: [0] * len(cut) for dim, cut in even.cuts.items()}
    if all(len(shape) == len(first_shape) for shape, _ in facts.values()):
        for rank, dim in itertools.product(placement.flat, extents):
            extents[dim][even.piece_index(dim, placement.coordinate(rank) or ())] = facts[rank][0][dim]
    shape = [sum(extents[dim]) if dim in extents else size for dim, size in enumerate(first_shape)]
    layout = Layout.of(placement, sbp, shape, extents)
    if any(fact != (layout.piece_shape(rank), first_dtype) for rank, fact in facts.items()):
        pieces = ", ".join(f"rank {rank}: {describe(dtype, shape)}" for rank, (shape, dtype) in facts.items())
        raise LayoutError(
            f"from_local() cannot join these pieces as {sbp}: {pieces}. "
            "They must have one dtype, and may differ in size only along a split dimension."
        )
    return layout

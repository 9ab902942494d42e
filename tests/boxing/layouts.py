"""Seeded random layouts, and pieces that add up to a known value."""

import math

import torch

from globalmode import sbp
from globalmode.comm import objects
from globalmode.layouts import Layout, Placement

SUMMABLE = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64),
]
OTHERS = [torch.bool, torch.float8_e4m3fn, torch.float8_e5m2]


def random_shape(rng):
    """0-d and empty shapes too, and some large enough to be cut among senders."""
    if rng.random() < 0.15:
        return rng.choice([(20_000,), (131, 130), (3, 5, 1200)])
    return tuple(
        rng.choice([0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 16]) for _ in range(rng.choice([0, 1, 2, 2, 3, 3]))
    )


def random_placement(rng, world_size, type="cpu"):
    count = world_size if rng.random() < 0.5 else rng.randint(1, world_size)
    ranks = rng.sample(range(world_size), count)
    if rng.random() < 0.5:
        ranks.sort()
    shape = []
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        divisors = [n for n in range(1, count + 1) if count % n == 0]
        shape.append(rng.choice(divisors[1:-1] * 3 + divisors))
        count //= shape[-1]
    return Placement(type, torch.tensor(ranks).view(*shape, count))


def random_sbp(rng, placement, shape, partial=True):
    choices = [sbp.broadcast, *map(sbp.split, range(len(shape))), *([sbp.partial_sum] * partial)]
    return tuple(rng.choice(choices) for _ in placement.shape)


def random_layout(rng, placement, shape, partial=True):
    even = Layout.of(placement, random_sbp(rng, placement, shape, partial), shape)
    extents = {}
    for dim, pieces in even.cuts.items():
        if rng.random() < 0.4:
            edges = [0, *sorted(rng.randint(0, shape[dim]) for _ in pieces[1:]), shape[dim]]
            extents[dim] = [edges[i + 1] - edges[i] for i in range(len(pieces))]
    return Layout.of(placement, even.sbp, shape, extents)


def random_pair(rng, world_size, partial=True):
    shape, first = random_shape(rng), random_placement(rng, world_size)
    second = first if rng.random() < 0.35 else random_placement(rng, world_size)
    return random_layout(rng, first, shape, partial), random_layout(rng, second, shape, partial)


def random_value(shape, dtype):
    """Small whole numbers, which every dtype adds exactly."""
    whole = torch.randint(0, 2 if dtype == torch.bool else 40, shape)
    return (whole * (1 + 2j) if dtype.is_complex else whole).to(dtype)


def everyones(piece):
    """Every rank's piece. They travel as bytes, since not every dtype survives pickle."""
    data = torch.empty(piece.shape, dtype=piece.dtype).copy_(piece).view(-1).view(torch.uint8).numpy()
    return [
        torch.empty(shape, dtype=piece.dtype)
        if not data.size
        else torch.tensor(data).view(piece.dtype).view(shape)
        for data, shape in objects.all_gather_object((data, tuple(piece.shape)))
    ]


def disguised(piece, rng):
    """The same values in memory that gloo would misread."""
    if piece.is_complex() and rng.random() < 0.5:
        return piece.conj().resolve_conj().conj()
    if piece.ndim >= 2 and rng.random() < 0.5:
        return piece.mT.contiguous().mT
    return torch.stack([piece, piece], -1)[..., 1]


def slices(box):
    return tuple(slice(*span) for span in box)


def term_of(layout, rank):
    """Which term of the sum a rank holds, and of how many."""
    axes = zip(layout.placement.coordinate(rank), layout.placement.shape, layout.sbp)
    partial = [(index, size) for index, size, entry in axes if entry == sbp.partial_sum]
    term = 0
    for index, size in partial:
        term = term * size + index
    return term, math.prod(size for _, size in partial)


def piece_of(whole, layout, rank):
    """The rank's piece. Terms are small whole numbers of both signs, so that any order adds them exactly."""
    box = layout.box(rank)
    if box is None:
        return whole.new_empty(0)
    term, terms = term_of(layout, rank)
    if terms > 1:
        noise = torch.randint(-3, 4, (terms - 1, *whole.shape), generator=torch.Generator().manual_seed(1))
        exact = whole if whole.is_complex() else whole.long()
        whole = (noise[term - 1] if term else exact - noise.sum(0)).to(whole.dtype)
    return whole[slices(box)].clone()


def assembled(pieces, layout):
    """The whole value of every rank's piece, having checked their shapes and that replicas are equal."""
    terms = {}
    for rank, piece in enumerate(pieces):
        assert tuple(piece.shape) == layout.piece_shape(rank)
        if rank in layout.placement:
            first = terms.setdefault((layout.box(rank), term_of(layout, rank)), piece)
            assert same_bits(first, piece)
    dtype = pieces[0].dtype
    whole = torch.zeros(layout.shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    for (box, _), piece in terms.items():
        whole[slices(box)] += piece.to(whole.dtype)
    return whole.to(dtype) if dtype.is_floating_point or dtype.is_complex else whole.long().to(dtype)


def same_bits(a, b):
    def bits(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))

"""Seeded random programs of ops, views, in-place writes and boxing, run on global and on plain tensors."""

import math
import random

import torch
import torch.nn.functional as F

import globalmode as gm
from globalmode import sbp


def random_placement(rng):
    size = gm.world_size()
    if size == 4 and rng.random() < 0.3:
        return gm.placement("cpu", [[0, 1], [2, 3]])
    return gm.placement("cpu", None if rng.random() < 0.6 else rng.sample(range(size), rng.randint(1, size)))


def random_sbp(rng, placement, ndim):
    options = [sbp.broadcast, sbp.partial_sum, *(sbp.split(dim) for dim in [*range(ndim)] * 2)]
    return tuple(rng.choice(options) for _ in placement.shape)


def random_view(rng, shape):
    if not shape:
        return lambda t: t[None]
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start, step, index = rng.randint(0, shape[dim]), rng.randint(1, 3), rng.randrange(max(shape[dim], 1))
    stop, pick = rng.randint(start, shape[dim]) + rng.randint(0, 3), rng.random()
    size = math.prod(shape)
    rows = rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1])
    return rng.choice(
        [
            lambda t: t[(slice(None),) * dim + (slice(start // 2, stop, step),)],
            lambda t: t.select(dim, index) if shape[dim] else t,
            lambda t: t.transpose(dim, other),
            lambda t: t.unsqueeze(dim) if len(shape) < 4 else t.squeeze(),
            lambda t: t.reshape(rows, size // rows),
            lambda t: t.flatten(min(dim, other), max(dim, other)),
            lambda t: t.chunk(2, dim)[-(pick < 0.5)],
            lambda t: t.diagonal(0, dim, other) if dim != other else t.detach(),
            lambda t: t.contiguous(),
        ]
    )


def random_op(rng, shape):
    """A function of two tensors of this shape. Values are whole numbers, so every result is exact."""
    dim, keep = rng.randrange(max(len(shape), 1)), rng.random() < 0.5
    has_elements = 0 not in shape
    options = [
        lambda a, b: a + b,
        lambda a, b: a - 2 * b + 1,
        lambda a, b: (a * b).remainder(17),
        lambda a, b: torch.where(a > b, a, -b),
        lambda a, b: a.sum(dim, keepdim=keep),
        lambda a, b: a + b.sum(),
        lambda a, b: a.cumsum(dim).clamp(-50, 50),
        lambda a, b: a.sort(dim).values,
        lambda a, b: a[b > 0],
        lambda a, b: a + torch.randint_like(a, 5),
        lambda a, b: F.dropout(a, 0.5),
    ]
    if shape:
        options += [
            lambda a, b: a.flip(dim),
            lambda a, b: (a @ torch.ones(shape[-1], 2).double()).remainder(13),
        ]
    if shape and math.prod(shape) < 200:
        options += [lambda a, b: torch.cat([a, b], dim), lambda a, b: torch.stack([a, b], dim).flatten(0, 1)]
    if shape and has_elements:
        index = torch.tensor([rng.randrange(shape[dim]) for _ in range(3)])
        options += [lambda a, b: a.amax(dim, keepdim=keep), lambda a, b: a.index_select(dim, index)]
    return rng.choice(options)


def random_write(rng, shape):
    options = [
        lambda a, b: a.add_(b),
        lambda a, b: a.copy_(b),
        lambda a, b: a.mul_(-2).remainder_(23),
        lambda a, b: a.clamp_(min=-1),
        lambda a, b: a.fill_(3),
        lambda a, b: a.masked_fill_(b > 1, 4),
        lambda a, b: a.random_(7),
        lambda a, b: torch.add(b, 1, out=a),
        lambda a, b: a.numpy().__isub__(1),
    ]
    if shape and 0 not in shape:
        rows = rng.sample(range(shape[0]), rng.randint(1, shape[0]))
        options.append(lambda a, b: a.__setitem__(rows, b[rows]))
    return rng.choice(options)


def run_program(seed, steps=30):
    """Raise if any live tensor ends up with another value or other strides than in one process."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pairs = []

    def fresh(shape, placement):
        plain = torch.randint(-5, 6, shape).double()
        return gm.to_global(plain, placement, random_sbp(rng, placement, len(shape))), plain

    def both(function, *operands):
        state = torch.get_rng_state()
        ours = function(*(operand[0] for operand in operands))
        torch.set_rng_state(state)
        return ours, function(*(operand[1] for operand in operands))

    for _ in range(2):
        pairs.append(fresh([rng.randint(1, 7) for _ in range(rng.randint(1, 3))], random_placement(rng)))
    with rng.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])():
        for _ in range(steps):
            pair, kind = rng.choice(pairs), rng.random()
            ours, plain = pair
            shape = tuple(plain.shape)
            if kind < 0.35:
                pairs.append(both(random_view(rng, shape), pair))
            elif kind < 0.45:
                placement = random_placement(rng)
                moved = ours.to_global(placement, random_sbp(rng, placement, len(shape)))
                pairs.append(
                    (
                        moved,
                        plain
                        if moved is ours
                        else torch.empty_strided(shape, moved.stride(), dtype=plain.dtype).copy_(plain),
                    )
                )
            else:
                other = fresh(shape, ours.placement)
                other = (other[1], other[1]) if rng.random() < 0.2 else other
                if kind < 0.75:
                    pairs.append(both(random_op(rng, shape), pair, other))
                else:
                    both(random_write(rng, shape), pair, other)
            checked, expected = rng.choice(pairs)
            assert checked.tolist() == expected.tolist(), f"program {seed}"
        for ours, plain in pairs:
            assert ours.shape == plain.shape and ours.tolist() == plain.tolist(), f"program {seed}"
            significant = [dim for dim, size in enumerate(plain.shape) if size > 1 and plain.numel()]
            assert all(ours.stride(dim) == plain.stride(dim) for dim in significant), f"program {seed}"

"""`as_strided` as reshapes and slices."""

import random

import torch

from globalmode.compiling.as_strided import as_view_ops


def random_view(tensor, choose):
    for _ in range(3):
        dim = choose.randrange(tensor.ndim)
        size = tensor.shape[dim]
        start = choose.randrange(size)
        tensor = choose.choice(
            [
                tensor.narrow(dim, start, choose.randint(1, size - start)),
                tensor[(slice(None),) * dim + (slice(start, None, 2),)],
                tensor.transpose(0, dim),
                tensor.unflatten(dim, (2, -1) if size % 2 == 0 else (1, -1)),
                tensor.unsqueeze(dim).expand(*tensor.shape[:dim], 2, *tensor.shape[dim:]),
                tensor.unfold(dim, min(2, size), 1),
            ]
        )
    return tensor


def test_steps_give_the_same_view_or_are_refused():
    choose, rewritten = random.Random(0), 0
    for _ in range(500):
        base = torch.arange(72).view(4, 3, 6).permute(choose.sample(range(3), 3))
        view = random_view(base, choose)
        steps = as_view_ops(base, view.shape, view.stride(), view.storage_offset())
        if steps is None:
            continue
        rewritten += 1
        for result in base, base.contiguous():  # a backend may lay the base out in another order
            for op, *args in steps:
                result = op(result, *args)
            assert torch.equal(result, view)
    assert rewritten > 250

"""Run a function on global tensors and in one process, and compare values and gradients."""

import torch
from torch.utils._pytree import tree_leaves

import globalmode as gm
from globalmode import sbp


def spread(x, layout, placement=None):
    """`x` as a global tensor; None leaves it plain. Partial sums get terms of mixed signs on every rank."""
    placement = placement or gm.placement("cpu")
    if layout is None:
        return x.clone()
    if layout != sbp.partial_sum:
        return gm.to_global(x.clone(), placement, layout)
    generator = torch.Generator().manual_seed(7)
    noise = torch.randint(-4, 5, (len(placement.flat) - 1, *x.shape), generator=generator).to(x.dtype)
    terms = [*noise, x - noise.sum(0, dtype=x.dtype)]
    return gm.from_local(terms[placement.flat.index(gm.rank())], placement, layout)


def run(function, inputs):
    inputs = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
    results = tree_leaves(function(*inputs))
    outputs = [result for result in results if result.requires_grad]
    if not outputs:
        return results, []
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in outputs]
    leaves = [x for x in inputs if x.requires_grad]
    return results, torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def compare(function, inputs, layouts, placement=None, **tolerance):
    """The global results, and the trace of the forward and backward passes."""
    expected = run(function, [x.clone() for x in inputs])
    operands = [spread(x, layout, placement) for x, layout in zip(inputs, layouts, strict=True)]
    with gm.trace() as log:
        actual = run(function, operands)
    torch.testing.assert_close(
        gm.gather(actual), expected, equal_nan=True, msg=lambda text: f"{layouts}: {text}", **tolerance
    )
    return actual[0], log

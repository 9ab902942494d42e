"""Real architectures at batch 3 on 2 ranks match one process, and share out their arithmetic."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import globalmode as gm
from tests.harness import on_ranks
from tests.ops.zoo import MODELS

# The fourth is replayed, unless a guard fails once, as it may if an earlier test's model is collected.
MOST_CALLS = 6


def outputs(module, inputs):
    torch.manual_seed(1)
    return [leaf for leaf in tree_leaves(module(**inputs)) if isinstance(leaf, torch.Tensor)]


def train_step(module, inputs):
    """The outputs, then the gradients and buffers after one backward pass."""
    results = outputs(module, inputs)
    sum(result.sin().mean() for result in results if result.requires_grad).backward()
    return results, [parameter.grad for parameter in module.parameters()], list(module.buffers())


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


def assert_split(log):
    assert log.split_fraction >= 0.95, str(log)
    # Rank 0 has two of the three samples; work on loose tokens may be shared evenly.
    assert log.own_flops / log.flops < (0.72, 0.51)[gm.rank()], str(log)


@on_ranks(2)
@pytest.mark.parametrize("name", MODELS)
def test_inference(name):
    module, inputs = build(name)
    with torch.no_grad():
        expected = outputs(module.eval(), inputs)
        for _ in range(MOST_CALLS):
            with gm.global_mode(), gm.trace() as log:
                actual = outputs(module, inputs)
            torch.testing.assert_close(gm.gather(actual), expected, rtol=1e-4, atol=2e-5)
            assert_split(log)
            if type(module).__name__ in log.replays:
                break
    assert log.replays == [type(module).__name__], log.refusals


@on_ranks(2)
@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    module, inputs = build(name)
    twin, _ = build(name)
    for _ in range(MOST_CALLS):
        module.zero_grad(), twin.zero_grad()
        expected = train_step(twin.train(), inputs)
        with gm.global_mode(), gm.trace() as log:
            actual = train_step(module.train(), inputs)
        torch.testing.assert_close(gm.gather(actual), expected, rtol=1e-3, atol=5e-5)
        assert_split(log)
        if type(module).__name__ in log.replays:
            break
    if name != "wav2vec2":  # It sets `requires_grad` of its input, so only its children are replayed.
        assert log.replays == [type(module).__name__], log.refusals

"""Fewer samples than ranks: each sample has a row of a grid, and nothing passes between the rows."""

import random

import pytest
import torch
import torch.nn.functional as F

import globalmode as gm
from globalmode import sbp
from tests.core.random_ops import random_view
from tests.core.support import same
from tests.harness import on_leader, on_ranks

GRID, BY_SAMPLES_AND_TOKENS = [[0, 1], [2, 3]], (sbp.split(0), sbp.split(1))


@on_ranks(4)
def test_a_linear_layer_flattens_both_cuts_without_sending():
    whole, layer = torch.randn(2, 5, 3, requires_grad=True), torch.nn.Linear(3, 4)
    x = gm.to_global(whole.detach(), gm.placement("cpu", GRID), BY_SAMPLES_AND_TOKENS).requires_grad_()
    with gm.trace() as log:
        (grad,) = torch.autograd.grad((result := layer(x)).square().sum(), x)
    assert not log.collectives and result.sbp == grad.sbp == BY_SAMPLES_AND_TOKENS
    same([result, grad], [layer(whole), *torch.autograd.grad(layer(whole).square().sum(), whole)])


@on_ranks(4)
def test_views_are_the_same_whichever_shape_owns_the_memory():
    for seed in range(60):
        rng = random.Random(seed)
        whole = torch.randn(2, rng.randint(2, 6), rng.randint(1, 4))
        apart = gm.to_global(whole, gm.placement("cpu", GRID), BY_SAMPLES_AND_TOKENS)
        flat = apart.flatten(0, 1).clone()
        tensors = [apart.flatten(0, 1), flat, whole.flatten(0, 1)]
        for view in [lambda t, shape=whole.shape: t.view(shape), None, None]:
            tensors = list(map(view or random_view(rng, tensors[2].shape), tensors))
            assert tensors[0].global_layout == tensors[1].global_layout or not tensors[2].numel(), seed
        for tensor in tensors:
            tensor.add_(1)
        same([*tensors[:2], apart, flat], [tensors[2], tensors[2], whole, whole.flatten(0, 1)])


def guided_steps():
    from examples import tiny_models

    torch.manual_seed(0)
    net, text = tiny_models.unet((32, 64), 8).eval(), torch.randn(2, 6, 32)

    def step(latents):
        without, guided = net(torch.cat([latents] * 2), 10, text).sample.chunk(2)
        return latents - 0.1 * (without + 3 * (guided - without))

    return net, step


def check_guidance():
    (net, step), logs = guided_steps(), []
    expected = actual = torch.randn(1, 4, 8, 8)
    with torch.no_grad(), gm.global_mode(within_samples=True):
        for _ in range(8):
            with gm.trace() as log:
                actual = step(actual)
            with gm.global_mode(False):
                expected = step(expected)
            same(actual, expected, atol=1e-4, rtol=1e-4)
            assert log.own_flops <= 0.27 * log.flops
            logs.append(log)
            if log.replays == [type(net).__name__]:
                break
    assert logs[-1].replays == [type(net).__name__], logs[-1].refusals
    inside = [c for c in logs[-1].collectives if "diffusers" in c.source.file]
    assert inside and all("[0, 1, 2, 3]" not in c.detail and c.detail.count("(split(0), ") for c in inside), (
        inside
    )


@on_ranks(4)
def test_guidance_is_two_by_two():
    check_guidance()


@on_leader(4)
def test_guidance_is_two_by_two_under_a_leader():
    check_guidance()


@on_ranks(4)
@pytest.mark.parametrize(
    ("samples", "needs_grad", "ranks"),
    [(2, False, GRID), (2, True, None), (3, False, None), (1, False, None)],
)
def test_other_batches_are_cut_among_all_ranks(samples, needs_grad, ranks):
    x, weight = torch.randn(samples, 3, 8, 4), torch.randn(5, 3, 3, 3, requires_grad=needs_grad)
    with gm.global_mode(within_samples=True):
        result = F.conv2d(x, weight, padding=1)
    assert result.placement == gm.placement("cpu", ranks) and result.sbp[-1] == sbp.split(2)
    same(result, F.conv2d(x, weight, padding=1))


@on_ranks(4)
def test_guidance_with_sharded_weights():
    (net, step), latents = guided_steps(), torch.randn(1, 4, 8, 8)
    with torch.no_grad():
        expected = step(step(latents))
        gm.shard_weights(net)
        with gm.global_mode(within_samples=True), gm.trace() as log:
            same(step(step(latents)), expected, atol=1e-4, rtol=1e-4)
    assert log.own_flops <= 0.27 * log.flops


@on_ranks(4, pool="no grids of the user's")
def test_a_script_need_not_know_of_the_grid():
    layer, x, everyone = torch.nn.Linear(3, 4), torch.randn(2, 6, 3), gm.placement("cpu")

    def script(y, place):
        flat, picked = place(torch.arange(48.0).view(2, 6, 4)), place(torch.tensor([1, 0, 1]))
        flat[0] += y[1]
        y[flat > 30] = 1
        y.mul_(flat.softmax(1))
        return y[picked], torch.cat([flat, y], 1), torch.equal(flat, y), y.argmax(1).tolist(), y.mT @ flat

    with torch.no_grad():
        expected = script(layer(x), lambda t: t)
        with gm.global_mode(within_samples=True):
            y = layer(x)
            assert y.placement.ranks == GRID
            assert y.to_global(sbp=sbp.split(0)).placement == y.to_global(everyone).placement == everyone
            same(y.to_global(y.placement, sbp.broadcast).to_local(), gm.gather(y))
            same(script(y, lambda t: gm.to_global(t, everyone, sbp.split(0))), expected)

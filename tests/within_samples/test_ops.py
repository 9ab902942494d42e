"""Ops on a tensor that is split in space keep the split, fetch only halos, and give one process's values."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import globalmode as gm
from globalmode import sbp
from tests.core.support import same, spread
from tests.harness import on_ranks


def compare(function, x, dim, *weights, placement=None):
    """With gradients. Returns the names of the collectives of the forward pass, and of the backward pass."""
    leaves = [tensor.clone().requires_grad_() for tensor in (x, *weights)]
    try:
        expected = function(*leaves)
    except RuntimeError:
        return None
    grad = torch.randn_like(expected)
    expected_grads = torch.autograd.grad(expected, leaves, grad)
    given = spread(x, sbp.split(dim)) if placement is None else gm.to_global(x, placement, dim)
    leaves = [given.requires_grad_(), *leaves[1:]]
    with gm.trace() as forward:
        actual = function(*leaves)
    with gm.trace() as backward:
        grads = torch.autograd.grad(actual, leaves, grad)
    same([actual, *grads], [expected, *expected_grads])
    assert actual.stride() == expected.stride() or 1 in actual.shape
    assert not forward.fallbacks and (actual.sbp == given.sbp or 1 in actual.shape[2:])
    return [{collective.name for collective in log.collectives} for log in (forward, backward)]


def image(rng, ndim, channels=4):
    x = torch.randn(
        rng.choice([1, 2]), channels, *(rng.randint(2, 9) for _ in range(ndim)), dtype=torch.float64
    )
    formats = {2: torch.channels_last, 3: torch.channels_last_3d}
    return x.contiguous(memory_format=formats[ndim]) if ndim > 1 and rng.random() < 0.3 else x


@on_ranks(2, 4)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_random_convolutions(is_transposed):
    rng, seen = random.Random(gm.world_size()), set()
    for _ in range(40):
        ndim, groups = rng.randint(1, 3), rng.choice([1, 2])
        kernel, stride, padding, dilation = (
            [rng.randint(*bounds) for _ in range(ndim)] for bounds in [(1, 4), (1, 3), (0, 3), (1, 2)]
        )
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if is_transposed:
            options["output_padding"] = [rng.randrange(step) for step in stride]
        function = getattr(F, f"conv{'_transpose' * is_transposed}{ndim}d")
        weights = [torch.randn(shape, dtype=torch.float64) for shape in [(4, 4 // groups, *kernel), (4,)]]
        names = compare(partial(function, **options), image(rng, ndim), rng.randrange(ndim) + 2, *weights)
        seen.update(*names or ())
    assert seen == {"halo", "halo_sum"}


@on_ranks(3)
def test_random_pooling():
    rng, seen = random.Random(0), set()
    for _ in range(80):
        ndim, kernel = rng.randint(1, 3), rng.randint(1, 4)
        options = {
            "stride": rng.randint(1, 3),
            "padding": rng.randint(0, kernel // 2),
            "ceil_mode": rng.random() < 0.5,
        }
        kind = rng.choice(["max", "avg"])
        options |= (
            {"dilation": rng.randint(1, 2)} if kind == "max" else {"count_include_pad": rng.random() < 0.5}
        )
        function, x = getattr(F, f"{kind}_pool{ndim}d"), image(rng, ndim)
        if kind == "max" and min(x.shape[2:]) < 2 * kernel:  # A window may then lie wholly in the padding.
            options["dilation"] = 1
        names = compare(partial(function, kernel_size=kernel, **options), x, rng.randrange(ndim) + 2)
        seen.update(names[0] if names else ())
    assert seen == {"halo"}


OTHERS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest, uneven": lambda x: F.interpolate(x, size=(17, 5)),
    "nearest, by a fraction": lambda x: F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
    "nearest, by four and one": lambda x: F.interpolate(x, scale_factor=(4, 1), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=3, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "constant": lambda x: F.pad(x, (0, 1, 3, 2), value=2.0),
    "constant, of every dimension": lambda x: F.pad(x, (0, 0, 1, 1, 0, 0, 0, 0)),
    "reflect": lambda x: F.pad(x, (1, 1, 2, 1), mode="reflect"),
    "replicate": lambda x: F.pad(x, (4, 0, 0, 5), mode="replicate"),
}


@on_ranks(3)
def test_resampling_and_padding():
    for (name, function), dim in itertools.product(OTHERS.items(), [2, 3]):
        forward, _ = compare(function, torch.randn(2, 4, 10, 8, dtype=torch.float64), dim)
        assert forward <= {"halo"}, name


@on_ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_resampling_rounds_as_the_kernel_for_the_whole(dtype):
    cases = [
        ((80, 80), {"scale_factor": 1.01}),
        ((40, 40), {"scale_factor": 2.02}),
        ((62, 62), {"size": 224}),
    ]
    cases += [
        ((4, 8), {"size": (82, 100)}),
        ((16, 4), {"size": (100, 82)}),
        ((40, 30), {"scale_factor": 1.01}),
    ]
    for (shape, options), mode, channels in itertools.product(cases, ["nearest", "nearest-exact"], [2, 5]):
        x = torch.randn(1, *shape, channels, dtype=dtype).movedim(-1, 1)
        for each in x, x.contiguous():
            resample = partial(F.interpolate, mode=mode, **options)
            same(resample(spread(each, sbp.split(2))), resample(each), atol=0, rtol=0)


@on_ranks(3)
@pytest.mark.parametrize("is_affine", [False, True])
def test_group_norm_joins_moments(is_affine):
    x = torch.randn(2, 6, 7, 2, dtype=torch.float64) + 1e3
    weights = torch.randn(2 * is_affine, 6, dtype=torch.float64)
    for dim, memory_format in itertools.product([2, 3], [torch.contiguous_format, torch.channels_last]):
        compare(
            lambda x, *rest: F.group_norm(x, 2, *rest),
            x.contiguous(memory_format=memory_format),
            dim,
            *weights,
        )
    large = spread(torch.randn(1, 6, 300, 20), sbp.split(2))
    with gm.trace() as log:
        F.group_norm(large, 2)
    assert len(log.collectives) == 1 and log.bytes_sent < 100


@on_ranks(4)
def test_a_halo_goes_to_neighbours_and_to_the_same_samples_ranks():
    x, weight = torch.randn(2, 4, 8, 5, dtype=torch.float64), torch.randn(4, 4, 3, 3, dtype=torch.float64)
    rows = spread(x, sbp.split(2))
    with gm.trace() as log:
        F.conv2d(rows, weight, padding=1)
    assert log.bytes_sent == x[:, :, 0].nbytes * (1 if gm.rank() in (0, 3) else 2)
    assert log.own_flops * 4 == log.flops
    for ranks, layout in [
        ([[0, 1], [2, 3]], (sbp.split(0), sbp.split(2))),
        ([[0, 1], [2, 3]], (sbp.split(2), sbp.split(2))),
        ([[3, 1], [2, 0]], (sbp.split(3), sbp.broadcast)),
        ([2, 0, 3], sbp.split(2)),
    ]:
        names = compare(
            lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1), 3, 2, 1),
            x,
            layout,
            weight,
            placement=gm.placement("cpu", ranks),
        )
        assert names[0] == {"halo"}


@on_ranks(4)
@pytest.mark.parametrize(("heads", "shared"), [(8, 8), (8, 2), (3, 3), (3, 1), (1, 1)])
@pytest.mark.parametrize("mask", [None, "causal", "padding", "bias"])
def test_attention(heads, shared, mask):
    leaves = [torch.randn(1, count, 23, 6, requires_grad=True) for count in (heads, shared, shared)]
    masks = {"padding": torch.arange(23).view(1, 1, 1, -1) < 20, "bias": torch.randn(heads, 23, 23)[None]}
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "enable_gqa": heads != shared}
    expected = F.scaled_dot_product_attention(*leaves, **options)
    grads = torch.autograd.grad(expected.square().sum(), leaves)
    for place in lambda t: t, lambda t: spread(t, sbp.split(2)):
        with gm.global_mode(within_samples=True), gm.trace() as log:
            named = dict(zip(["query", "key", "value"], map(place, leaves)))
            actual = F.scaled_dot_product_attention(**named, **options)
            same([actual, *torch.autograd.grad(actual.square().sum(), leaves)], [expected, *grads])
        assert log.own_flops <= (0.34 if heads == 3 else 0.27) * log.flops and not log.fallbacks

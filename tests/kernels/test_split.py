"""Kernels and users' ops on global tensors: the right values, from each rank's own rows."""

import contextlib
from unittest import mock

import globalmode_kernels as gk
import numpy as np
import pytest
import torch
from globalmode_kernels.runtime.kernel import KERNELS

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.engine import value_checks
from tests.harness import on_ranks
from tests.kernels import cases, models


@contextlib.contextmanager
def pieces_seen(name):
    """The shapes of the first inputs on which the kernel runs in this rank."""
    shapes, reference = [], KERNELS[name].reference

    def spy(*args):
        assert all(type(arg) is not gm.GlobalTensor for arg in args)
        shapes.append(tuple(args[0].shape))
        return reference(*args)

    with mock.patch.object(KERNELS[name], "reference", spy):
        yield shapes


def own(size):
    return len(torch.arange(size).tensor_split(gm.world_size())[gm.rank()])


# For each kernel: the function, its split inputs' number and batch dimension, and the other arguments.
CALLS = {
    "host_scalar_add": (gk.host_scalar_add, 1, 0, lambda: [torch.tensor(0.5)]),
    "geglu": (gk.geglu, 1, 0, lambda: []),
    "group_norm_silu": (gk.group_norm_silu, 1, 0, lambda: [2, torch.randn(4), torch.randn(4)]),
    "guided_step": (gk.guided_step, 3, 0, lambda: [torch.tensor(3.0), cases.COEFFICIENTS.clone()]),
    "fused_qkv_reshape": (cases.qkv, 3, 1, lambda: [2, True]),
}


@on_ranks(2)
def test_ranks_meet_after_a_users_op_but_not_after_a_kernel():
    x, before = gm.to_global(torch.randn(4, 6), gm.placement("cpu"), sbp.split(0)), value_checks.made
    gk.geglu(x)
    assert value_checks.made == before
    gm.op(lambda rows: rows * 2, rule="n _ -> n _")(x)
    assert value_checks.made > before


@on_ranks(2, 3)
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", CALLS)
def test_split_inputs_stay_split_and_have_the_right_gradients(name, rows):
    function, count, dim, make = CALLS[name]
    batches = [torch.randn(rows, 4, 6).movedim(0, dim).contiguous() for _ in range(count)]
    others = make()
    leaves = [value.requires_grad_() for value in (*batches, *others) if isinstance(value, torch.Tensor)]
    expected = cases.results(function(*batches, *others))
    weights = [torch.randn(value.shape) for value in expected]
    expected_grads = torch.autograd.grad(sum((y * w).sum() for y, w in zip(expected, weights)), leaves)

    split = [gm.to_global(batch, gm.placement("cpu"), sbp.split(dim)) for batch in batches]
    with gm.trace() as log, pieces_seen(name) as shapes:
        got = cases.results(function(*split, *others))
    assert not log.collectives and not log.fallbacks
    assert [shape[dim] for shape in shapes] == ([own(rows)] if own(rows) else [])
    assert all(value.sbp == (sbp.split(0),) for value in got)
    torch.testing.assert_close(gm.gather(got), expected)

    with gm.trace() as log:
        sum((y * w).sum() for y, w in zip(got, weights)).backward()
    assert not log.fallbacks
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected_grads), atol=1e-4, rtol=1e-4)


@on_ranks(2)
def test_a_dimension_that_a_kernel_needs_whole_is_boxed():
    x, ranks = torch.randn(4, 4, 6), gm.placement("cpu")
    for layout in (sbp.split(1), sbp.split(2), sbp.partial_sum):
        spread = gm.to_global(x, ranks, layout)
        torch.testing.assert_close(gm.gather(gk.geglu(spread)), gk.geglu(x))
        torch.testing.assert_close(gm.gather(gk.group_norm_silu(spread, 2)), gk.group_norm_silu(x, 2))
        torch.testing.assert_close(gm.gather(gk.host_scalar_add(spread, 1.5)), x + 1.5)
        for head_major in (False, True):
            got = cases.qkv(spread, x, spread, 3, head_major)
            torch.testing.assert_close(gm.gather(got), cases.headed(x, x, x, 3, head_major))


@on_ranks(2)
@pytest.mark.parametrize("prompts", [1, 3])
def test_a_fused_pipeline_gives_the_unfused_images(prompts):
    pipe = models.tiny_pipeline()
    expected = models.images_of(pipe, prompts)
    with (
        gk.fuse(pipe),
        global_mode(),
        gm.trace() as log,
        pieces_seen("geglu") as gated,
        pieces_seen("group_norm_silu") as normed,
    ):
        images = models.images_of(pipe, prompts)
    np.testing.assert_allclose(images, expected, atol=1e-4, rtol=0)
    assert not log.fallbacks
    # Guidance doubles the batch, and each rank has its share of that.
    assert len(gated) >= 8 and len(normed) >= 32
    assert {shape[0] for shape in gated + normed[:32]} <= {prompts, 2 * own(prompts)}


@on_ranks(2, 3)
@pytest.mark.parametrize("rows", [1, 4])
def test_a_users_op_runs_on_pieces_without_any_registration(rows):
    seen = []

    @gm.op(rule="n _, n -> n _, n", host_inputs="lengths")
    def keep_prefixes(x, lengths):
        seen.append(lengths.tolist())
        kept = x * torch.tensor([[i < n for i in range(x.shape[1])] for n in seen[-1]]).view(x.shape)
        return kept, kept.sum(1)

    x, lengths = torch.randn(rows, 5, requires_grad=True), torch.arange(1, rows + 1)
    mask = torch.arange(5) < lengths[:, None]
    with gm.trace() as log:
        split = gm.to_global(x, gm.placement("cpu"), sbp.split(0))
        before = len(log.collectives)
        kept, totals = keep_prefixes(split, lengths)
    assert len(log.collectives) == before and not log.fallbacks
    assert seen[-1] == lengths.tensor_split(gm.world_size())[gm.rank()].tolist()
    assert (kept.sbp, totals.shape) == ((sbp.split(0),), (rows,))
    torch.testing.assert_close(gm.gather(totals), (x * mask).sum(1))
    totals.sum().backward()
    assert torch.equal(x.grad, mask.float())


@on_ranks(2)
def test_rules_with_sums_writes_and_none_at_all():
    project = gm.op(rule=gm.Rule("m k, k n -> m n", sums="k"))(lambda a, b: a @ b)
    ranked = gm.op(lambda x: x.argsort(0))

    @gm.op(rule="... -> ", mutates_args="x")
    def double(x):
        x.mul_(2)

    a, b, ranks = torch.randn(3, 64), torch.randn(64, 2), gm.placement("cpu")
    product = project(gm.to_global(a, ranks, sbp.split(1)), gm.to_global(b, ranks, sbp.split(0)))
    assert product.sbp == (sbp.partial_sum,)
    torch.testing.assert_close(gm.gather(product), a @ b)

    x = gm.to_global(a, ranks, sbp.split(0))
    with gm.trace() as log:
        double(x)
        assert not log.collectives
        order = ranked(x)
    assert len(log.fallbacks) == 1
    assert torch.equal(gm.gather(x), 2 * a) and torch.equal(gm.gather(order), a.argsort(0))


@on_ranks(2)
def test_a_rule_registered_after_a_fallback_takes_effect():
    @torch.library.custom_op("globalmode_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    x = gm.to_global(torch.arange(4.0), gm.placement("cpu"), sbp.split(0))
    assert cube(x).sbp == (sbp.broadcast,)
    gm.register_rule(cube, "... -> ...")
    assert cube(x).sbp == (sbp.split(0),) and cube(x).tolist() == [0, 1, 8, 27]


@on_ranks(2)
def test_a_rule_that_does_not_fit_the_call_is_an_error():
    x = gm.to_global(torch.ones(4, 3), gm.placement("cpu"), sbp.split(0))
    with pytest.raises(gm.LayoutError, match=r"does not fit a tensor of shape \[4, 3\]"):
        gm.op(rule="n -> n")(lambda x: -x)(x)
    with pytest.raises(gm.LayoutError, match="does not fit results"):
        gm.op(rule="n _ -> n")(lambda x: -x)(x)


MISFITS = [
    ("n -> n", lambda x: -x),
    ("n _ -> n", lambda x: -x),
    ("n d -> n d", lambda x: x.T.clone()),
    ("n d -> n d", lambda x: x[:1].clone()),
    ("n d -> n d", lambda x: torch.cat([x, x])),
    ("n d -> n d", lambda x: torch.from_numpy(np.tile(x.numpy(), (2, 1)))),
    (lambda x: "n d, n d -> n d", lambda x: -x),
    (lambda x: "n d -> n d, n d", lambda x: -x),
    (lambda x: "n d", lambda x: -x),
    (lambda x: 3, lambda x: -x),
    (lambda x: x.sum().item(), lambda x: -x),
    (gm.Rule("n d -> n d", resize=lambda sizes: {"rows": sizes["n"]}), lambda x: -x),
]


@on_ranks(2)
@pytest.mark.parametrize(("rule", "body"), MISFITS)
def test_a_rule_that_does_not_fit_is_reported_with_the_ops_name(rule, body):
    def misfit(x):
        return body(x)

    x = gm.to_global(torch.ones(4, 3), gm.placement("cpu"), sbp.split(0))
    with pytest.raises((RuntimeError, TypeError), match=r"misfit\(\)"):
        gm.op(rule=rule)(misfit)(x)


@on_ranks(2)
@pytest.mark.parametrize(
    ("rule", "body", "layout"),
    [
        ("n d -> d", lambda x: x.sum(0), sbp.broadcast),
        ("... -> ", lambda x: x.sum(), sbp.broadcast),
        ("n d -> m d", lambda x: x.cumsum(0), sbp.broadcast),
        ("n _ -> n n", lambda x: x @ x.T, sbp.broadcast),
        ("n d -> n d, d", lambda x: (-x, x.sum(0)), sbp.broadcast),
        (gm.Rule("... -> ", sums="..."), lambda x: x.sum(), sbp.partial_sum),
    ],
)
def test_a_split_that_could_only_be_wrong_is_not_made(rule, body, layout):
    x = torch.randn(4, 3)
    got = gm.op(rule=rule)(body)(gm.to_global(x, gm.placement("cpu"), sbp.split(0)))
    torch.testing.assert_close(gm.gather(got), body(x))
    assert cases.results(got)[-1].sbp == (layout,)

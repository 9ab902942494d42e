"""Reductions, losses and batch norm over a split dimension: right, and without gathering the operand."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import globalmode as gm
from globalmode import sbp
from tests.harness import on_ranks
from tests.ops.compare import compare, spread

aten = torch.ops.aten
ROWS = sbp.split(0)

REDUCTIONS = {
    "mean": lambda x: (x.mean(), x.mean(0), x.mean((0, -1), keepdim=True)),
    "variance": lambda x: (
        x.var(),
        torch.std_mean(x, (0, 2)),
        torch.var_mean(x, 0, correction=0, keepdim=True),
    ),
    "norm": lambda x: [
        torch.linalg.vector_norm(x, p, (0, 2)) for p in (0, 1, 2, 3, -1, torch.inf, -torch.inf)
    ],
    "distance": lambda x: (
        x.dist(x.cos(), 3),
        F.pairwise_distance(x.transpose(0, 2), x.transpose(0, 2).cos()),
    ),
    "extremes": lambda x: (
        x.max(),
        x.min(),
        x.amax((0, 1)),
        x.amin(0, keepdim=True),
        x.detach().aminmax(dim=0),
    ),
    "positions": lambda x: (
        x.argmax(),
        x.argmin(0),
        x.max(0),
        x.min(-3, keepdim=True),
        x.argmax(keepdim=True),
    ),
    "truth": lambda x: (
        (x > 2).any(),
        (x > -2).all(0),
        (x > 0).any((0, 2), keepdim=True),
        (x > 1).byte().any(0),
    ),
    "product": lambda x: (x.prod(0), x.detach().long().prod(0), x.detach().sign().prod()),
    "softmax": lambda x: (x.logsumexp((0, 1)), x.softmax(0), x.log_softmax(0)),
}


@on_ranks(3)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_in_every_layout(name):
    for rows in (1, 2, 7):
        x = torch.randn(rows, 4, 3, dtype=torch.float64)
        for layout in (ROWS, sbp.split(2), sbp.partial_sum):
            _, log = compare(REDUCTIONS[name], [x], [layout])
            assert not log.fallbacks


@on_ranks(4)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_on_other_placements(name):
    x = torch.randn(5, 4, 3, dtype=torch.float64)
    grid = gm.placement("cpu", [[0, 1], [2, 3]])
    for layout in [(ROWS, sbp.split(2)), (ROWS, ROWS), (sbp.partial_sum, ROWS), (sbp.split(1), ROWS)]:
        compare(REDUCTIONS[name], [x], [layout], grid)
    compare(REDUCTIONS[name], [x], [ROWS], gm.placement("cpu", [3, 1]))


@on_ranks(2)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_a_block_cyclic_split(name):
    x = torch.randn(2, 3, 4, 3, dtype=torch.float64)
    compare(lambda x: REDUCTIONS[name](x.flatten(0, 1)), [x], [sbp.split(1)])


@on_ranks(2)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_do_not_gather(name):
    x = spread(torch.randn(2000, 4, 3), ROWS)
    with gm.trace() as log:
        REDUCTIONS[name](x)
    assert 0 < log.bytes_sent < x.to_local().nbytes / 20


@on_ranks(3)
def test_ties_nans_and_infinities():
    nan, inf = torch.nan, torch.inf
    x = torch.tensor(
        [[1, 0, -inf, 2], [3, nan, -inf, inf], [3, 5, -inf, 0], [1, nan, -inf, inf], [3, 0, -inf, 1]]
    )
    for name in ("positions", "extremes", "softmax"):
        torch.testing.assert_close(
            gm.gather(REDUCTIONS[name](spread(x[..., None], ROWS))),
            REDUCTIONS[name](x[..., None]),
            equal_nan=True,
        )


@on_ranks(3)
def test_precision():
    ones = spread(torch.ones(7), ROWS)
    assert (ones.mean().item(), (ones * 0.1).var().item()) == (1.0, 0.0)
    large = torch.full((700, 200), 900.0, dtype=torch.float16)
    assert spread(large, ROWS).mean().item() == 900.0
    offset = torch.randn(50) + 1e4
    torch.testing.assert_close(gm.gather(spread(offset, ROWS).var()), offset.var())
    scores, labels = torch.randn(30000, 16).half(), torch.randint(16, (30000,))
    loss = F.cross_entropy(spread(scores, ROWS), labels)
    torch.testing.assert_close(gm.gather(loss), F.cross_entropy(scores.float(), labels).half())


def labels(x):
    """With ignored ones, and none that count in the last rank's rows."""
    return torch.tensor([1, -100, 0, 2, 1, -100, -100])[: len(x)]


LOSSES = {
    "mse": lambda x, **how: F.mse_loss(x, x.detach().cos(), **how),
    "l1": lambda x, **how: F.l1_loss(x, x.cos(), **how),
    "smooth_l1": lambda x, **how: F.smooth_l1_loss(x, x.cos(), **how),
    "huber": lambda x, **how: F.huber_loss(x, x.cos(), **how),
    "soft_margin": lambda x, **how: F.soft_margin_loss(x, x.detach().cos().sign(), **how),
    "bce": lambda x, **how: F.binary_cross_entropy(x.sigmoid(), (x > 1).float(), torch.arange(3.0), **how),
    "bce_logits": lambda x, **how: F.binary_cross_entropy_with_logits(x, (x > 1).float(), **how),
    "log_sigmoid": lambda x, **how: F.multilabel_soft_margin_loss(x, (x > 1).float(), **how),
    "cross_entropy": lambda x, **how: F.cross_entropy(x, labels(x), torch.arange(1.0, 4), **how),
    "smoothed": lambda x, **how: F.cross_entropy(x, labels(x), label_smoothing=0.1, **how),
    "per_pixel": lambda x, **how: F.cross_entropy(x[..., None, None], labels(x)[:, None, None], **how),
    "margin": lambda x, **how: F.multi_margin_loss(x, x.argmin(1), **how),
    "multilabel": lambda x, **how: F.multilabel_margin_loss(x, x.argsort(1) - 1, **how),
}


@on_ranks(3)
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    for rows in (1, 7):
        for reduction in ("none", "sum", "mean"):
            _, log = compare(partial(LOSSES[name], reduction=reduction), [torch.randn(rows, 3)], [ROWS])
            assert not log.fallbacks
            assert all(collective.bytes_sent <= 16 for collective in log.collectives), str(log)


@on_ranks(3)
@pytest.mark.parametrize("layout", [ROWS, sbp.split(1), sbp.split(-1)], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4, affine=False, momentum=None),
        lambda: nn.BatchNorm2d(4, track_running_stats=False),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    ],
    ids=["default", "cumulative", "untracked", "instance"],
)
def test_batch_norm_uses_the_whole_batch(make, layout):
    reference = make()
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    layer = copy.deepcopy(reference)
    for rows, training in [(5, True), (2, True), (1, True), (2, False)]:  # Two or one leave a rank no rows.
        x = torch.randn(rows, 4, 3, 5) * torch.arange(1.0, rows + 1).view(-1, 1, 1, 1) + 3
        layers = iter([reference.train(training), layer.train(training)])

        def step(x, layers=layers):
            module = next(layers)
            y = module(x)
            grads = torch.autograd.grad(y.sin().sum(), [x, *module.parameters()], retain_graph=True)
            return y, grads

        (y, *_), log = compare(step, [x], [layout], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(layer.state_dict(), reference.state_dict())
        assert not log.fallbacks
        assert layout != ROWS or y.sbp == (ROWS,)


@on_ranks(2)
def test_batch_norm_sends_statistics_once_each_way():
    _, log = compare(nn.BatchNorm2d(4), [torch.randn(6, 4, 8, 8)], [ROWS])
    assert [collective.bytes_sent for collective in log.collectives] == [2 * 4 * 4] * 2


@on_ranks(2)
def test_batch_norm_in_mixed_precision():
    x = torch.randn(5, 4, 6).bfloat16()
    compare(nn.BatchNorm1d(4), [x], [ROWS], rtol=2e-2, atol=2e-2)
    compare(nn.BatchNorm1d(4).bfloat16(), [x], [ROWS], rtol=2e-2, atol=2e-2)


@on_ranks(2)
@pytest.mark.parametrize("op", ["cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_with_update"])
def test_other_batch_norm_kernels_are_served_by_the_native_one(op):
    def normalise(x, weight, bias):
        running = torch.zeros(4), torch.ones(4)
        if not isinstance(x, gm.GlobalTensor):
            return F.batch_norm(x, *running, weight, bias, True), running
        training = [] if op.startswith("_") else [True]
        return getattr(aten, op)(x, weight, bias, *running, *training, 0.1, 1e-5)[0], running

    _, log = compare(normalise, [torch.randn(5, 4, 3), torch.randn(4), torch.randn(4)], [ROWS, None, None])
    assert not log.fallbacks

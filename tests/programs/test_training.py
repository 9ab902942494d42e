"""A program's backward pass, and the sums of its gradients."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode.engine import buckets, commands
from globalmode.programs.replay import lowering
from tests.core.support import is_plain
from tests.harness import on_ranks
from tests.programs.support import WARM, Net, compare
from tests.programs.test_replay import TWISTS

TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def train(net, steps=WARM + 2, loss_of=lambda net, x: net(x).square().mean(), **zeroing):
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.1), []
    for _ in range(steps):
        optimizer.zero_grad(**zeroing)
        x = torch.randn(5, 4, requires_grad=True)
        loss_of(net, x).backward()
        seen.append([tensor.grad.clone() for tensor in (x, *net.parameters())])
        assert all(map(is_plain, seen[-1]))
        optimizer.step()
    return seen, net.state_dict()


@on_ranks(2, 3)
@pytest.mark.parametrize("twist", [name for name in TWISTS if name not in ("buffer", "settings")])
def test_gradients_match_one_process(twist):
    log = compare(lambda: train(Net(TWISTS[twist])), **TOLERANCE)
    assert len(log.replays) == 3 and log.split_fraction == 1, log.refusals


def with_penalty(net, x):
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return slope.square().sum() + net(x).sum()


def with_weights_apart(net, x):
    (slope,) = torch.autograd.grad(net(x).sum(), net.first.weight)
    return (net(x) * slope.sum()).sum() + net.first.weight.square().sum()


LOSSES = {
    "second derivative": with_penalty,
    "autograd.grad": with_weights_apart,
    "called twice": lambda net, x: (net(x) * net(x.flip(0))).sum(),
    "reentrant checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=True).sum(),
    "checkpoint": lambda net, x: (checkpoint(net, x, use_reentrant=False) * net(x)).sum(),
}


@on_ranks(2)
@pytest.mark.parametrize("loss", LOSSES)
def test_other_ways_to_differentiate(loss):
    assert compare(lambda: train(Net(), loss_of=LOSSES[loss], set_to_none=False), **TOLERANCE).replays


@on_ranks(2)
def test_batch_norm_hooks_and_a_weight_that_is_frozen_later():
    def script():
        net, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Net()), []
        net[0].weight.register_hook(lambda grad: grad * 2)
        net[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        results = train(net)
        net.zero_grad(), net[2].first.requires_grad_(False)
        net(torch.randn(5, 4)).sum().backward()
        return results, seen, [weight.grad for weight in net.parameters()]

    assert len(compare(script, **TOLERANCE).replays) == 3


@on_ranks(2)
def test_an_overwritten_input_or_result_is_an_error():
    net = Net()
    with gm.global_mode(sbp=gm.sbp.split(0)), gm.trace() as log:
        for step in range(WARM + 2):
            x = torch.randn(4, 4)
            result = net(x)
            loss = result.sum()
            with torch.no_grad():
                (x if step % 2 else result).add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert len(log.replays) == 3


@on_ranks(2)
def test_backward_runs_no_op_through_the_engine_and_sums_overlap_it():
    net, names, sums_so_far = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))), [], []
    with (
        mock.patch.object(lowering, "GROUP_BYTES", 20_000),
        mock.patch.object(buckets, "BUCKET_BYTES", 20_000),
        gm.global_mode(),
    ):
        for _ in range(WARM):
            x = torch.randn(4, 64, requires_grad=True)
            hidden = net(x)
        with gm.trace() as log, commands.intercepted(lambda c: names.append(c.name) or c.run()):
            x.register_hook(lambda grad: sums_so_far.append(len(log.collectives)))
            hidden.backward(torch.ones(4, 64))
    assert names.count("run_op") < 8 and sums_so_far[0] >= 3


def accumulate(net, counts):
    """One step for each count of micro-batches. Returns the gradients, and how many sums each step made."""
    optimizer, seen, sums = torch.optim.SGD(net.parameters(), 0.1), [], []
    for count in counts:
        with gm.trace() as log:
            for _ in range(count):
                F.mse_loss(net(torch.randn(4, 4)), torch.zeros(4, 2)).backward()
            optimizer.step()
        seen.append([weight.grad.clone() for weight in net.parameters()])
        sums.append(sum("bucket" in collective.detail for collective in log.collectives))
        optimizer.zero_grad(set_to_none=len(sums) % 2 == 0)
    return seen, sums


@on_ranks(2, 3)
def test_micro_batches_are_summed_once():
    sums = []

    def script():
        seen, sums[:] = accumulate(Net(), [4] * 5 + [2, 5, 1, 1])
        return seen

    compare(script, **TOLERANCE)
    assert sums[3:6] == [1, 1, 1] and sums[-1] == 1


@on_ranks(2)
@pytest.mark.parametrize("use", ["read", "kept", "cleared", "one rank, always"])
def test_gradients_that_are_used_between_micro_batches_are_whole(use):
    def script():
        net, kept = Net(), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        seen = []
        for step in range(24):
            net(torch.randn(4, 4)).sum().backward()
            if use == "one rank, always" and gm.rank() == 0:
                seen.append(net.first.weight.grad.clone())
            elif step == 21 and use == "cleared":
                net.first.weight.grad = None
            elif step == 21 and use in ("read", "kept"):
                seen.append((kept[0] if use == "kept" else net.first.weight.grad).clone())
            if step % 4 == 3:
                kept[:] = [net.first.weight.grad]
                optimizer.step(), optimizer.zero_grad(set_to_none=False)
        return seen if gm.rank() == 0 else None, net.state_dict()

    assert compare(script, **TOLERANCE).replays

"""A slice of a batch is computed on the ranks that hold it, unless spreading it pays."""

import copy

import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import sbp
from tests.core.support import exchanges, own_rows, same, spread
from tests.harness import on_leader, on_ranks


def feed_forward():
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))


def attend(q):
    return (q @ q.mT).softmax(-1) @ q


def into(out, function, x, size=1):
    for start in range(0, len(x), size):
        out[start : start + size] = function(x[start : start + size])
    return out


LOOPS = {
    "slices": lambda net, x: torch.cat([net(x[i : i + 1]) for i in range(len(x))]),
    "chunks": lambda net, x: torch.cat([net(chunk) for chunk in x.chunk(len(x))]),
    "rows": lambda net, x: torch.stack([net(row[None])[0] for row in x]),
    "written": lambda net, x: into(torch.zeros_like(x), net, x),
    "columns first": lambda net, x: torch.cat([net[1](one.mT.contiguous().mT) for one in x.split(1)]),
    "attention": lambda net, x: into(torch.zeros_like(x), attend, net(x), size=2),
}


def check_loops():
    whole, net = torch.randn(2 * gm.world_size(), 5, 4), feed_forward()
    for name, loop in LOOPS.items():
        x = spread(whole)
        with torch.no_grad(), gm.trace() as log:
            result = loop(net, x)
        assert not exchanges(log) and log.own_flops * gm.world_size() == log.flops > 0, f"{name}: {log}"
        same(result, loop(net, whole).detach())


@on_ranks(2, 3)
def test_each_rank_computes_its_own_slices_and_nothing_is_sent():
    check_loops()


@on_leader(2)
def test_each_rank_computes_its_own_slices_under_a_leader():
    check_loops()


def check_gradients():
    def gradients(loop, net, x):
        result = loop(net, x.requires_grad_())
        (result * torch.arange(len(result))[:, None, None]).square().sum().backward()
        return result.detach(), x.grad, [weight.grad for weight in net[1].parameters()]

    whole, net = torch.randn(5, 3, 4).double(), feed_forward().double()
    loops = LOOPS | {
        "plain target": lambda net, x: into(torch.zeros(x.shape).double(), net, x),
        "from the end": lambda net, x: torch.cat([net(x[-2:]), net(x[1:-1]), net(x[-9:1]), net(x[::4])]),
    }
    for loop in loops.values():
        expected = gradients(loop, copy.deepcopy(net), whole.clone())
        same(gradients(loop, copy.deepcopy(net), spread(whole)), expected)


@on_ranks(2, 3)
def test_gradients_are_those_of_one_process():
    check_gradients()


@on_leader(2)
def test_gradients_are_those_of_one_process_under_a_leader():
    check_gradients()


@on_ranks(2)
def test_backward_sends_only_the_weights_gradients():
    x, net = spread(torch.randn(8, 5, 4)).requires_grad_(), feed_forward()
    with gm.trace() as log:
        LOOPS["slices"](net, x).square().sum().backward()
    assert len(log.collectives) == 1 and len(x.grad.to_local()) == 4 and log.own_flops * 2 == log.flops, str(
        log
    )


@on_ranks(2)
def test_a_plain_target_costs_one_collective_for_each_slice():
    whole = torch.randn(6, 5, 4)
    x = spread(whole)
    with gm.trace() as log:
        result = into(torch.zeros(6, 5, 4), attend, x)
    assert len(log.collectives) == 6 and log.own_flops * 2 == log.flops
    same(result, attend(whole))


@on_ranks(4)
def test_a_slice_with_one_sample_on_each_of_a_few_ranks_stays_there():
    whole, net = torch.randn(4, 5, 4), feed_forward()
    x = spread(whole)
    with gm.trace() as log:
        result = net(x[2:])
    assert not log.collectives and len(result.to_local()) == [0, 0, 1, 1][gm.rank()]
    same(result, net(whole[2:]))


BATCHES = {
    "three samples": (lambda x: x[3:], nn.Linear(4, 2), 3),
    "one channel": (lambda x: x.view(6, 1, 5, 4)[3:], nn.Conv2d(1, 2, 3, bias=False), 3),
    "flattened channel": (lambda x: x.view(6, 1, 5, 4)[:3].relu().flatten(1), nn.Linear(20, 2), 3),
    "a row that is a batch": (lambda x: x[4], nn.Linear(4, 2), 5),
    "squeezed": (lambda x: x[4:5].squeeze(0), nn.Linear(4, 2), 5),
    "expanded": (lambda x: x[4:5, 0].relu().expand(6, 4), nn.Linear(4, 2), 6),
}


@on_ranks(2)
def test_a_layer_spreads_several_samples_and_cuts_between_them():
    whole = torch.randn(6, 5, 4)
    for name, (take, layer, samples) in BATCHES.items():
        layer.reset_parameters()
        x = spread(whole)
        with gm.trace() as log:
            result = layer(take(x))
        assert len(log.collectives) == 1 and log.split_fraction == 1, f"{name}: {log}"
        assert result.sbp == (sbp.split(0),) and len(result.to_local()) == own_rows(samples), name
        same(result, layer(take(whole)))


@on_ranks(2)
@pytest.mark.parametrize(("tokens", "is_spread"), [(16, False), (1024, True)])
def test_work_without_weights_is_spread_if_it_outweighs_the_move(tokens, is_spread):
    whole = torch.randn(4, tokens, 32)
    half = spread(whole)[2:]
    result = half @ half.mT
    assert len(result.to_local()) == (1 if is_spread else [0, 2][gm.rank()])
    same(result, whole[2:] @ whole[2:].mT, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_diffusers_sliced_attention_and_vae_run_where_the_samples_are():
    import diffusers
    from diffusers.models.attention_processor import Attention

    attention = Attention(8, heads=4, dim_head=2)
    attention.set_attention_slice(2)
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    vae.enable_slicing()
    calls = [(attention, torch.randn(4, 6, 8)), (lambda z: vae.decode(z).sample, torch.randn(4, 4, 4, 4))]
    for call, whole in calls:
        x = spread(whole)
        with torch.no_grad(), gm.trace() as log, gm.global_mode(gm.placement("cpu"), sbp.split(0)):
            result = call(x)
        assert not log.collectives and log.own_flops * 2 == log.flops, str(log)
        same(result, call(whole).detach(), rtol=1e-4, atol=1e-5)

"""One sample on all ranks: one process's result, with a quarter of the arithmetic on each of four ranks."""

import os

import pytest
import torch

import globalmode as gm
from globalmode import sbp
from globalmode.comm import tracing
from globalmode.launch.report.page import render
from globalmode.launch.report.tally import Tally
from tests.core.support import same
from tests.harness import on_leader, on_ranks
from tests.within_samples.models import MODELS

MOST_CALLS = 6


def built(name):
    torch.manual_seed(0)
    return MODELS[name]()


@on_ranks(4)
@pytest.mark.parametrize("name", MODELS)
def test_the_busiest_rank_does_little_more_than_a_quarter(name):
    call = built(name)
    with torch.no_grad():
        expected = call()
        with gm.global_mode(within_samples=True), gm.trace() as log:
            same(call(), expected, atol=2e-5, rtol=1e-4)
    assert log.own_flops <= 0.3 * log.flops and not log.fallbacks


def check_training(name, shard):
    call, twin = built(name), built(name)
    shard(call.net)

    def step(call):
        call.net.train().zero_grad()
        (result := call()).sin().mean().backward()
        return result, [weight.grad for weight in call.net.parameters()], list(call.net.buffers())

    for _ in range(MOST_CALLS):
        expected = step(twin)
        with gm.global_mode(within_samples=True), gm.trace() as log:
            actual = step(call)
        same(actual, expected, atol=5e-5, rtol=1e-3)
        assert log.own_flops <= 1.15 * log.flops / gm.world_size()
        if log.replays:
            break
    assert log.replays == [type(call.net).__name__], log.refusals


@on_ranks(3)
@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_gradients_op_by_op_and_in_a_program(name):
    check_training(name, lambda net: net)


@on_leader(2)
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_under_a_leader_with_sharded_weights(name):
    check_training(name, gm.shard_weights)


@on_ranks(2)
def test_other_lengths_and_batches_after_a_program():
    net, replays = built("llama").net, []
    with torch.no_grad():
        for rows, length in [(1, 20)] * 4 + [(1, 21), (1, 26), (1, 30), (1, 3), (3, 20), (4, 20), (1, 20)]:
            ids = torch.randint(64, (rows, length))
            expected = net(ids).logits
            with gm.global_mode(within_samples=True), gm.trace() as log:
                actual = net(ids).logits
            same(actual, expected)
            assert actual.sbp == (sbp.split(0 if rows == 4 else 1),)
            replays += log.replays
        assert replays
        expected = net.generate(ids, max_new_tokens=6, do_sample=False)
        with gm.global_mode(within_samples=True):
            same(net.generate(ids, max_new_tokens=6, do_sample=False), expected)


@on_ranks(2)
def test_unasked_only_large_work_is_cut_and_a_cache_is_gathered_once():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_key_value_heads=2, **sizes)
    net, ids = LlamaForCausalLM(config).eval(), torch.randint(64, (1, 600))
    tally = Tally()
    with torch.no_grad():
        expected = net(torch.cat([ids, ids[:, :2]], 1)).logits[:, -1:]
        with gm.global_mode(), gm.trace() as short:
            net(ids[:, :100])
        with gm.global_mode():
            with tracing.only(tally):
                cache = net(ids).past_key_values
            net(ids[:, :1], past_key_values=cache)
            with gm.trace() as later:
                actual = net(ids[:, 1:2], past_key_values=cache).logits
    same(actual, expected)
    assert not short.collectives and not later.collectives
    assert tally.own_flops < 0.6 * tally.flops  # The narrow layers for keys and values stay whole.
    assert "LlamaForCausalLM</td><td>by tokens, over 2 ranks; by attention heads" in render("", [tally])


@on_ranks(2)
def test_asking_for_it():
    layer, x = torch.nn.Linear(4, 4), torch.randn(1, 6, 4)

    def is_cut(**options):
        with gm.global_mode(**options):
            return isinstance(layer(x), gm.GlobalTensor)

    assert not is_cut() and is_cut(within_samples=True)
    os.environ["GLOBALMODE_WITHIN_SAMPLES"] = "1"
    assert is_cut() and not is_cut(within_samples=False)
    os.environ["GLOBALMODE_WITHIN_SAMPLES"] = "yes"
    with pytest.raises(gm.GlobalModeError, match="Set it to 1 or 0"):
        is_cut()
    with pytest.raises(TypeError, match="True, False or None"):
        is_cut(within_samples="on")
    with pytest.raises(gm.LayoutError, match=r"is for sbp\.auto"):
        is_cut(within_samples=True, sbp=sbp.split(0))


@on_ranks(4)
@pytest.mark.parametrize("name", ["stable_diffusion", "sd3"])
def test_a_fused_pipeline_stays_cut(name):
    import globalmode_kernels as gk

    call, logs = built(name), []
    with torch.no_grad():
        expected = call()
        for prepare in lambda pipe: None, gk.fuse:
            prepare(call.pipe)
            with gm.global_mode(within_samples=True, data_parallel=False), gm.trace() as log:
                same(call(), expected, atol=2e-5, rtol=1e-4)
            logs.append(log)
    assert logs[1].own_flops <= 0.3 * logs[1].flops and logs[1].bytes_sent <= 1.2 * logs[0].bytes_sent

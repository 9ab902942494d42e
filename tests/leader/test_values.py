"""Under a leader, ops, random programs and random modules give what one process gives."""

import copy
import io
import os
import sys
import threading
import types
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import globalmode as gm
from globalmode import sbp
from tests.core.random_ops import run_program
from tests.core.support import same, spread
from tests.harness import on_leader
from tests.leader.support import on_each_rank
from tests.ops.survey import Settings, survey
from tests.programs import test_random_modules as random_modules
from tests.programs.support import WARM, Net, compare

COUNT = int(os.environ.get("GLOBALMODE_PROGRAMS", "20"))
MATMUL = torch.backends.cuda.matmul


@on_leader(2, timeout=600)
def test_pytorchs_op_samples():
    outcomes = dict(survey(Settings(1, backward=True)))
    failures = [case for outcome in outcomes.values() for case in (outcome.wrong + outcome.raised)[:1]]
    assert len(outcomes) > 500 and not failures, "\n".join(failures)
    assert sum(bool(outcome.fallbacks) for outcome in outcomes.values()) <= len(outcomes) // 10


@on_leader(2, 3, timeout=600)
def test_random_programs():
    for seed in range(COUNT):
        run_program(1000 * seed + gm.world_size())


@on_leader(2, 3, timeout=600)
@pytest.mark.filterwarnings("ignore:data_parallel")
def test_random_modules():
    for first in range(0, 2 * COUNT, random_modules.PER_TEST):
        random_modules.test_random_modules_match_one_process(first)


@on_leader(3)
def test_followers_do_their_share():
    rows = gm.op(rule="n _ -> n _")(lambda x: torch.full_like(x, gm.rank()))
    with gm.global_mode():
        assert rows(nn.Linear(2, 1)(torch.ones(7, 2))).flatten().tolist() == [0, 0, 0, 1, 1, 2, 2]


@on_leader(2)
def test_draws_keep_one_stream():
    def script():
        net, generator = Net().train(), torch.Generator().manual_seed(3)
        results = []
        for _ in range(WARM + 1):
            y = net(torch.randn(5, 4))
            with torch.no_grad():
                y = y + F.dropout(y, 0.5) + torch.rand(()) + torch.empty_like(y).normal_(generator=generator)
                q = y[:, None, :, None]
                results += [y, F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)]
        return results, generator.get_state()

    assert compare(script).replays


@on_leader(2)
def test_followers_take_over_the_leaders_settings():
    def flags():
        cuda, mkldnn = torch.backends.cuda, torch.backends.mkldnn
        switches = [
            *(
                cuda.matmul.allow_tf32,
                torch.backends.cudnn.benchmark,
                mkldnn.enabled,
                cuda.flash_sdp_enabled(),
            ),
            *(torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()),
        ]
        return sum(bool(switch) << position for position, switch in enumerate(switches))

    before = on_each_rank(flags)
    with ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(benchmark=True))
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.inference_mode())
        for switch in torch.use_deterministic_algorithms, partial(setattr, MATMUL, "allow_tf32"):
            switch(True)
            stack.callback(switch, False)
        assert on_each_rank(flags) == [int(before[0]) ^ 0b111111] * 2
    assert on_each_rank(flags) == before


@on_leader(2)
def test_the_default_dtype_changes_between_two_calls():
    counts = spread(torch.arange(4) + 2**30)
    same(counts / 3, (torch.arange(4) + 2**30) / 3)
    torch.set_default_dtype(torch.float64)
    same(counts / 3, (torch.arange(4) + 2**30) / 3, rtol=0, atol=0)


@on_leader(2)
@torch.no_grad()
def test_autocast_changes_its_dtype_and_its_weights():
    layer, x = nn.Linear(64, 64), torch.randn(4, 64)
    for dtype in torch.bfloat16, torch.float16:
        for _ in range(2):
            layer.weight.data.neg_()
            with torch.autocast("cpu", dtype):
                expected = layer(x)
                with gm.global_mode():
                    same(layer(x), expected, rtol=0.02, atol=0.02)


@on_leader(2)
def test_what_cannot_be_sent_runs_on_the_leader_alone():
    whole, sparse = torch.randn(4, 4), torch.eye(4).to_sparse()
    with gm.trace() as log:
        same(torch.sparse.mm(sparse, spread(whole)), whole)
        same(spread(whole).add_(sparse), whole + sparse)
        same(spread(whole).to_sparse().to_dense(), whole)
    assert log.fallbacks


@on_leader(2)
def test_a_write_into_a_plain_tensor_sends_none_of_it():
    results, rows = torch.zeros(1000, 1000), spread(torch.randn(4, 1000))
    with gm.trace() as log:
        results[8:12] = rows
        results[8:12] += rows
    same(results[8:12], 2 * gm.gather(rows))
    assert log.bytes_sent == 0


@on_leader(2)
def test_copies_and_files_keep_what_is_shared():
    x = spread(torch.arange(12.0).view(4, 3))
    base, row = copy.deepcopy((x, x[3]))
    row.zero_()
    assert base.sum().item() == 36 and x.sum().item() == 66
    torch.save(x, file := io.BytesIO())
    same(x, torch.load(io.BytesIO(file.getvalue())))


@on_leader(2)
def test_a_module_that_was_called_loads_with_weights_only():
    net = torch.nn.Sequential(torch.nn.Linear(3, 2))
    with gm.global_mode():
        net(torch.ones(4, 3))
    torch.save(net, file := io.BytesIO())
    with torch.serialization.safe_globals([torch.nn.Sequential, torch.nn.Linear]):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()))[0].weight, net[0].weight)


@on_leader(2)
def test_a_memory_format_is_not_looked_up_in_the_script():
    # pickle searches every module for the owner of the name "torch.channels_last".
    script = types.ModuleType("only_on_the_leader")
    script.torch = torch
    modules = dict(sys.modules)
    sys.modules.clear()
    sys.modules.update({script.__name__: script, **modules})
    try:
        x = torch.arange(48.0).view(4, 3, 2, 2)
        same(spread(x).clone(memory_format=torch.channels_last), x)
    finally:
        del sys.modules[script.__name__]


@on_leader(2)
def test_a_call_that_needs_every_rank_says_so():
    with pytest.raises(gm.GlobalModeError, match=r"from_local\(\) .* needs every rank.*--every-rank"):
        gm.from_local(torch.ones(2), gm.placement("cpu"), sbp.split(0))
    same(gm.to_global(torch.ones(2), gm.placement("cpu", [1]), sbp.broadcast), torch.ones(2))


@on_leader(2, 3)
def test_threads_take_turns_and_are_split_and_replayed():
    net, inputs, results = Net(), torch.randn(4, 12, 5, 4), {}

    @torch.no_grad()
    def serve(number):
        results[number] = [net(x).tolist() for x in inputs[number]]

    with gm.start(), gm.trace() as log:
        threads = [threading.Thread(target=serve, args=[number]) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    same(torch.tensor([results[number] for number in range(4)]), net(inputs))
    assert log.split_fraction == 1 and log.replays and not gm.current_global_mode().is_enabled

"""A replay gives what the Python gives, in any layout, and keeps the ranks in step."""

import contextlib
import dataclasses
import functools
import gc
import pickle
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.engine import commands
from globalmode.programs import budget, calls
from globalmode.programs.replay.pieces import Pattern, joined
from globalmode.programs.replay.runner import Replayer
from globalmode.tensor.metadata import spec_of
from tests.core.support import own_rows, same, spread
from tests.harness import on_ranks
from tests.programs.support import WARM, Net, compare, programs_of


def repeated(twist, rows=5, count=WARM + 1):
    net = Net(twist)
    return [net(torch.randn(rows, 4)) for _ in range(count)], net.shift


def in_float32(net, hidden):
    with torch.autocast("cpu"):
        low = hidden @ net.second.weight.T
    with torch.no_grad():
        scale = hidden.abs().amax(1, keepdim=True)
    return hidden / scale + low.float().sum(1, keepdim=True)


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    GRU = nn.GRU(6, 6, batch_first=True)
TWISTS = {
    "batch size": lambda net, h: h / len(h) + torch.arange(h.shape[0])[:, None],
    "rows meet": lambda net, h: h - h.mean(0) + h.flip(0) + h[1],
    "guidance": lambda net, h: torch.sub(*torch.cat([h, h * 2]).chunk(2)),
    "dropout": lambda net, h: F.dropout(h, 0.5) + torch.randn(6),
    "writes": lambda net, h: h.mul_(2).clamp_(min=0.5).add_(h[:, :1].clone()),
    "buffer": lambda net, h: h + net.shift.mul_(0.9).add_(h.detach().mean(0)),
    "value": lambda net, h: h * 2 if (h < 100).all() else h,
    "mask": lambda net, h: h + h[:, net.shift > 0].sum(1, keepdim=True),
    "settings": in_float32,
    "recurrent": lambda net, h: GRU(h[:, None].expand(-1, 2, -1))[0][:, -1],
    "questions": lambda net, h: (
        h.view(-1, np.prod(h.shape[1:])) * (torch.__version__ > "2.0")
        + 0 * torch.distributed.is_initialized()
    ),
    "sources": lambda net, h: (
        h + torch.ones(len(h), 6) + h.new_zeros(6) + torch.empty(6).fill_(2).to(h.device)
    ),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("layout", [sbp.auto, sbp.split(0)], ids=str)
@pytest.mark.parametrize("twist", TWISTS)
def test_replays_match_one_process(twist, layout):
    with torch.no_grad():
        log = compare(lambda: repeated(TWISTS[twist]), functools.partial(global_mode, sbp=layout))
    assert log.replays == ["Net"] * 2, log.refusals
    assert log.split_fraction == 1 and log.own_flops < log.flops


@on_ranks(3)
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("ranks", [None, [2, 0]])
def test_ranks_without_rows(rows, ranks):
    with torch.no_grad():
        block = functools.partial(global_mode, gm.placement("cpu", ranks))
        assert compare(lambda: repeated(TWISTS["guidance"], rows), block).replays


@on_ranks(2)
def test_a_replay_is_one_command_and_runs_on_this_ranks_rows():
    net, x, names = Net(), torch.randn(5, 4), []
    with global_mode():
        for _ in range(WARM):
            net(x)
        with (
            gm.trace() as log,
            commands.intercepted(lambda command: names.append(command.name) or command.run()),
        ):
            result = net(x)
    assert names == ["replay"] and not log.collectives
    assert len(result.to_local()) == own_rows(5) and log.own_flops * 5 == log.flops * own_rows(5)


@on_ranks(2)
def test_split_weights():
    def script():
        net = Net()
        if gm.current_global_mode().is_enabled:
            spread(net.first, sbp.split(0))
            net.second.weight = nn.Parameter(spread(net.second.weight.detach(), sbp.split(1)))
        results = [net(torch.randn(1, 4)) for _ in range(WARM + 1)]
        sum(results).sum().backward()
        return results, [weight.grad for weight in net.parameters()]

    log = compare(script)
    assert len(log.replays) == 2 and log.split_fraction > 0.8


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    first: torch.Tensor
    rest: dict


class Aliasing(nn.Module):
    def forward(self, x, history):
        hidden = F.linear(x, torch.eye(4)).sin().cos().exp()
        history.append(hidden.T)
        del history[0]
        return Result(hidden, hidden[:, 0], {"given": x, "row": x[1], "history": history, "n": len(x)})


@on_ranks(2)
def test_results_share_memory_and_arguments_change_as_in_one_process():
    def script():
        net, history = Aliasing(), [torch.zeros(4, 2)]
        for _ in range(WARM + 2):
            x = torch.randn(2, 4)
            result = net(x, history)
        assert result.rest["given"] is x and result.rest["history"] is history
        result.first.zero_(), result.rest["row"].add_(1)
        return vars(result), x

    assert compare(script, functools.partial(global_mode, sbp=sbp.split(0))).replays


@on_ranks(2)
def test_a_branch_on_a_value_is_checked_at_each_replay():
    def script():
        net = Net(lambda net, h: F.dropout(h) * 2 if F.dropout(h).sum() > 1000 else h)
        net.first.weight.data.abs_()
        return [net(torch.rand(4, 4) * size) for size in [1] * WARM + [1000, 1] * WARM]

    assert len(compare(script).replays) >= WARM + 2


@on_ranks(2)
def test_one_ranks_bad_token_is_raised_everywhere_and_can_be_caught_in_forward():
    class Tolerant(nn.Module):
        def __init__(self, catches):
            super().__init__()
            self.net, self.embed, self.catches = Net(), nn.Embedding(5, 4), catches

        def forward(self, ids):
            hidden = self.net(torch.ones(len(ids), 4)).mean()
            try:
                return self.net(self.embed(ids)) + hidden
            except self.catches:
                return hidden

    def script():
        ids, bad = torch.randint(5, (4, 3)), torch.tensor([[0] * 3] * 3 + [[7] * 3])
        nets = Tolerant(IndexError), Tolerant(KeyError), nn.Sequential(nn.Embedding(5, 4), Net())
        results = [net(ids) for net in nets for _ in range(WARM)]
        for net in nets[1:]:
            with pytest.raises(IndexError):
                net(bad)
        return results, nets[0](bad), [net(ids) for net in nets]

    assert len(compare(script).replays) >= 5


@on_ranks(2)
@pytest.mark.parametrize("what", ["hook", "flop counter", "debugger", "budget"])
def test_one_rank_alone_may_be_unable_to_replay(what):
    def script():
        net, x, seen = Net(TWISTS["rows meet"]), torch.randn(4, 4), []
        results = [net(x) for _ in range(1 if what == "budget" else WARM)]
        with contextlib.ExitStack() as stack:
            if gm.rank() == 0 and what == "hook":
                stack.enter_context(net.first.register_forward_hook(lambda *_: seen.append(1)))
            elif gm.rank() == 0 and what == "flop counter":
                stack.enter_context(FlopCounterMode(display=False))
            elif gm.rank() == 0 and what == "debugger":
                sys.settrace(
                    lambda frame, *_: seen.append(1) if frame.f_code is Net.forward.__code__ else None
                )
                stack.callback(sys.settrace, None)
            elif gm.rank() == 0:
                stack.enter_context(mock.patch.object(budget, "seconds_left", lambda: -1))
            results += [net(x) for _ in range(2)]
        assert len(seen) == (2 if gm.rank() == 0 and what in ("hook", "debugger") else 0)
        return results + [net(x) for _ in range(WARM)]

    with torch.no_grad():
        assert compare(script).replays


@on_ranks(2)
@pytest.mark.parametrize("what", ["attribute", "weight", "input", "seed"])
def test_ranks_that_differ_are_still_found_out(what):
    net, x = Net(lambda net, h: h + torch.randn(6)), torch.randn(4, 4)
    with global_mode(), torch.no_grad():
        for _ in range(WARM):
            net(x)
        if what == "attribute":
            net.scale = 2.0 + gm.rank()
        elif what == "weight":
            net.first.weight.data = net.first.weight + gm.rank()
        elif what == "seed":
            torch.manual_seed(gm.rank())
        with pytest.raises(gm.RankMismatchError):
            net(x + gm.rank() * (what == "input")).tolist()


@on_ranks(2)
def test_one_rank_may_replay_work_that_is_not_split_by_itself():
    net, x = Net(), torch.randn(1, 4)
    with global_mode(), gm.trace() as log:
        results = [net(x) for _ in range(WARM if gm.rank() else 0)]
        net(torch.randn(4, 4)).tolist()
    assert len(log.replays) == gm.rank()
    same(results, [net(x)] * len(results))


@on_ranks(2)
def test_a_graph_can_be_sent_to_another_process():
    net, x = Net(lambda net, h: (2 - h**2).T.T[:, :6] - h.mean(0)), spread(torch.randn(5, 4))
    with global_mode(), torch.no_grad():
        expected = [net(x) for _ in range(WARM)][-1]
        graph = commands.exchange(pickle.dumps(programs_of(net)[0].replayer.graph))[1 - gm.rank()]
        state = [*net.first.parameters(), net.shift, *net.second.parameters()]
        with torch._C.DisableTorchFunction():
            (result,) = Replayer(pickle.loads(graph), state, "Net")([x])
    same(result, gm.gather(expected))


@on_ranks(2)
def test_replay_can_be_turned_off():
    assert not compare(lambda: repeated(None), functools.partial(global_mode, data_parallel=False)).replays
    with mock.patch.dict("os.environ", GLOBALMODE_DATA_PARALLEL="0"):
        assert not compare(lambda: repeated(None)).replays


@on_ranks(2)
def test_a_deleted_model_is_freed_at_once():
    net = Net()
    with global_mode(), gm.trace() as log, torch.no_grad():
        for _ in range(WARM):
            net(torch.randn(4, 4))
    weight = weakref.ref(net.first.weight)
    gc.disable()
    try:
        del net
        assert log.replays and weight() is None
    finally:
        gc.enable()


@on_ranks(2)
def test_programs_that_do_not_pay_are_dropped_and_those_kept_are_bounded():
    net, x = Net(lambda net, h: h * net.gain), torch.randn(4, 4)
    with global_mode(), gm.trace() as log:
        for step in range(30):
            net.gain = step
            net(x)
            assert len(programs_of(net)) <= calls.MOST_PROGRAMS
    assert not programs_of(net) and [refusal.reason for refusal in log.refusals] == [
        "Net.gain keeps changing"
    ]


@on_ranks(2)
def test_recording_keeps_to_its_share_of_the_time():
    clock = [0.0]

    def tick():
        clock[0] += 0.01
        return clock[0]

    with (
        mock.patch("time.perf_counter", tick),
        mock.patch.multiple(budget, _start=0.0, spent=0.0, earned=0.0, FREE_SECONDS=2),
    ):
        with global_mode(), gm.trace() as log:
            for _ in range(12):
                repeated(None, count=WARM)
                assert budget.spent <= budget.FREE_SECONDS + budget.SHARE * clock[0] + budget.earned
        assert 0 < budget.earned < budget.spent / 2
        assert 0 < len(log.replays) < 12 and log.refusals[0].reason == budget.OUT_OF_TIME
        clock[0] += 100
        assert compare(lambda: repeated(None)).replays


@on_ranks(2)
@torch.no_grad()
def test_a_piece_of_one_row_has_the_strides_of_its_spec():
    """Kernels tell channels-last by all strides, also that of a dimension of size 1."""
    whole = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    own = whole[gm.rank()].clone().as_strided((1, 4, 3, 3), (4, 1, 12, 4))
    result = joined(own, Pattern(spec_of(spread(whole).contiguous(memory_format=torch.channels_last))))
    assert result.to_local().stride() == whole.stride()
    same(F.group_norm(result, 2), F.group_norm(whole, 2))

"""Followers get the code that they need: a library's op by import, the user's by value, a compiled graph."""

import threading

import globalmode_kernels as gk
import pytest
import torch
from torch import Tensor, nn

import globalmode as gm
from globalmode.leader import ops
from tests.compiling.support import Noisy, check_training
from tests.core.support import same, spread
from tests.harness import on_leader
from tests.programs.support import WARM, Net, compare

SETTINGS = {"scale": 2.0}
WHOLE = torch.arange(24.0).view(6, 4) / 9


@gm.op(rule="n _ -> n _")
def scaled(x):
    return x * SETTINGS["scale"]


@torch.library.custom_op("test_leader::running_sum", mutates_args=())
def running_sum(x: Tensor, dim: int) -> Tensor:
    return x.cumsum(dim)


@on_leader(2)
@torch.no_grad()
def test_the_users_op_follows_a_global_that_changes():
    def script():
        net, results = Net(lambda net, hidden: scaled(hidden)), []
        for scale in 2.0, 3.0:
            SETTINGS["scale"] = scale
            results += [net(torch.randn(5, 4)) for _ in range(WARM + 1)]
        return results

    log = compare(script)
    assert len(log.replays) >= 4 and not log.fallbacks


@on_leader(2)
def test_the_users_op_under_autocast_and_in_backward():
    def script():
        net = Net(lambda net, hidden: scaled(hidden))
        for _ in range(WARM + 1):
            with torch.autocast("cpu"):
                result = net(torch.randn(5, 4))
            result.sum().backward()
        return result, net.first.weight.grad

    assert not compare(script, rtol=0.03, atol=0.03).fallbacks


@on_leader(2)
def test_an_op_runs_on_the_leader_alone_until_it_has_a_rule():
    with gm.trace() as before:
        same(running_sum(spread(WHOLE), 0), WHOLE.cumsum(0))
    gm.register_rule(running_sum, lambda x, dim: "n _ -> n _" if dim else None)
    with gm.trace() as after:
        result = running_sum(spread(WHOLE), 1)
    same(result, WHOLE.cumsum(1))
    assert before.fallbacks and not after.fallbacks and result.sbp == (gm.sbp.split(0),)


@on_leader(2)
def test_an_op_that_cannot_be_pickled_runs_on_the_leader_alone():
    lock = threading.Lock()

    @gm.op(rule="n _ -> n _", mutates_args="x")
    def double_(x: Tensor) -> None:
        with lock:
            x.mul_(2)

    x = spread(WHOLE)
    with gm.trace() as log:
        double_(x)
    same(x, WHOLE * 2)
    assert log.fallbacks and x.sbp == (gm.sbp.split(0),)


@on_leader(2)
def test_an_op_that_changes_at_every_call_is_not_defined_for_ever(monkeypatch):
    monkeypatch.setattr(ops, "_MOST_DEFINITIONS", 3)
    calls = []
    noting = gm.op(rule="n _ -> n _")(lambda x: calls.append(0) or x + 1)
    with gm.trace() as log:
        for _ in range(5):
            same(noting(spread(WHOLE)), WHOLE + 1)
    monkeypatch.undo()
    assert len(log.fallbacks) == 2


@on_leader(2)
def test_a_librarys_op_is_imported_and_replayed_with_gradients():
    def script():
        net = Net(lambda net, hidden: gk.geglu(hidden).repeat(1, 2))
        for _ in range(WARM + 1):
            net(torch.randn(5, 4)).sum().backward()
        return [weight.grad for weight in net.parameters()]

    log = compare(script)
    assert log.replays and not log.fallbacks


@on_leader(2)
@pytest.mark.parametrize("backend", ["aot_eager", lambda graph, inputs: graph])
def test_followers_compile_their_own_graphs(backend):
    _, log = check_training(Noisy(), [torch.randn(5, 6)], "auto", backend=backend)
    assert log.split_fraction == 1


@on_leader(2)
def test_a_backend_that_cannot_be_sent_is_left_out():
    lock, layer, x = threading.Lock(), nn.Linear(4, 4), torch.randn(6, 4)
    compiled = torch.compile(layer, backend=lambda graph, inputs: lock and graph)
    with gm.global_mode(), gm.trace() as log, pytest.warns(UserWarning, match="runs op by op"):
        result = compiled(x)
    same(result, layer(x))
    assert log.split_fraction == 1

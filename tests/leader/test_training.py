"""Backward under a leader, where a program is one node of autograd and followers keep only their tapes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from globalmode import sbp
from globalmode.engine import commands
from tests.harness import on_leader
from tests.programs.support import WARM, Net, compare

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def convolutional():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 3))


@on_leader(2, 3)
@pytest.mark.parametrize("replays", [False, True])
def test_steps_with_micro_batches_clipping_and_a_fused_optimizer(replays):
    def script():
        net, losses = convolutional(), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, fused=True)
        for step in range(4):
            for _ in range(2):
                losses.append(F.cross_entropy(net(torch.randn(7, 2, 4, 4)), torch.randint(3, (7,))))
                losses[-1].backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2)
        return losses, net.state_dict()

    log = compare(script, lambda: gm.global_mode(data_parallel=replays), **CLOSE)
    assert log.split_fraction == 1 and len(log.replays) == (5 if replays else 0)
    assert "reduce" in {collective.name for collective in log.collectives}


def penalty(net, x):
    (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    (slope.square().sum() + net(x).sum()).backward()


def third_order(net, x):
    value = net(x).sum()
    for _ in range(2):
        value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
    value.backward()


def twice(net, x):
    y = net(x)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()


def hooked(net, x):
    y = net(x)
    handle = net.first.weight.register_hook(lambda grad: grad * y.detach().sum().item())
    y.sum().backward()
    handle.remove()


def checked_for_nan(net, x):
    loss = net(x).sum()
    with torch.autograd.set_detect_anomaly(True):
        loss.backward()
        net(x).sum().backward()


BACKWARDS = {
    "anomaly detection": checked_for_nan,
    "gradient penalty": penalty,
    "third order": third_order,
    "retained": twice,
    "two calls": lambda net, x: (net(x) * net(x * 2)).sum().backward(),
    "chosen inputs": lambda net, x: net(x).sum().backward(inputs=[net.first.weight]),
    "written result": lambda net, x: (net(x) * 1).relu_().sum().backward(),
    "a hook that reads a split tensor": hooked,
}


@on_leader(2)
@pytest.mark.parametrize("backward", BACKWARDS)
@pytest.mark.parametrize("weights", ["plain", "global"])
def test_kinds_of_backward_through_a_program(weights, backward):
    def script():
        net, x = Net(), torch.randn(5, 4, requires_grad=True)
        if weights == "global" and gm.current_global_mode().is_enabled:
            gm.to_global(net, sbp=sbp.broadcast)
        for _ in range(WARM + 1):
            BACKWARDS[backward](net, x)
        return x.grad, [weight.grad for weight in net.parameters()]

    assert compare(script, **CLOSE).replays


@on_leader(2, 3)
def test_a_weight_that_is_used_on_pieces_and_by_the_engine():
    def twist(net, hidden):
        return F.linear(hidden.flip(0)[:, :4], net.first.weight, net.first.bias).cumsum(0) * net.first.bias

    def script():
        net = Net(twist)
        for _ in range(WARM):
            (net(torch.randn(5, 4)) * net(torch.randn(5, 4))).sum().backward()
        return [weight.grad for weight in net.parameters()]

    assert compare(script, **CLOSE).replays


@on_leader(2)
def test_autograd_still_refuses_what_one_process_would():
    net, x = Net(), torch.randn(5, 4)
    with gm.global_mode(), gm.trace() as log:
        for _ in range(WARM):
            loss = net(x).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        loss = net(x).sum()
        net.second.weight.detach().neg_()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    assert len(log.replays) == 2


class WithView(Net):
    def forward(self, x):
        y = super().forward(x) * 2
        return y, y[:, 0]


@on_leader(2)
def test_results_that_share_memory_keep_their_gradients():
    def script():
        net = WithView()
        for _ in range(WARM + 1):
            whole, column = net(torch.randn(5, 4))
            column.mul_(3)
            whole.square().sum().backward()
        return [weight.grad for weight in net.parameters()]

    compare(script, **CLOSE)


@on_leader(2)
def test_a_steps_commands_do_not_grow_with_the_model():
    def count(depth):
        net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)))
        with gm.global_mode():
            for _ in range(WARM):
                net(torch.randn(4, 8)).sum().backward()
            before = commands.digest()
            net(torch.randn(4, 8)).sum().backward()
            return commands.digest() - before

    assert 2 <= count(8) == count(32) < 10

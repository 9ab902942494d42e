"""An op that is not torch's own runs at each replay, and may do what its schema does not tell."""

import itertools
from unittest import mock

import pytest
import torch
from torch import Tensor

import globalmode as gm
from tests.core.support import own_rows
from tests.harness import on_ranks
from tests.programs.support import WARM, Net, compare

ROWS = []
TICKS = itertools.count()


@gm.op(rule="n _, _ _ -> n _", host_inputs="power")
def sharpen(x, weight, power):
    ROWS.append(len(x))
    return (x @ weight.T @ weight * power.item()).softmax(-1)


@gm.op(rule="n _ -> n _", host_inputs="count")
def first_columns(x, count):
    return x[:, : int(count)].clone()


@torch.library.custom_op("test_programs::positives", mutates_args=())
def positives(x: Tensor) -> Tensor:
    return x[x > 0]


@torch.library.custom_op("test_programs::noisy", mutates_args=())
def noisy(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("test_programs::tick", mutates_args=())
def tick() -> int:
    return next(TICKS)


@on_ranks(2)
@pytest.mark.parametrize("has_grad", [False, True])
def test_an_op_with_a_rule_is_replayed_on_own_rows(has_grad):
    def script():
        net = Net(lambda net, h: sharpen(h, net.second.weight, 3.0))
        with torch.set_grad_enabled(has_grad):
            results = [net(torch.randn(5, 4)) for _ in range(WARM + 1)]
        rows.append(ROWS[-1])
        if has_grad:
            sum(results).square().sum().backward()
        return results, [weight.grad for weight in net.parameters()]

    rows = []
    assert len(compare(script).replays) == 2 and rows == [5, own_rows(5)]


TWISTS = {
    "split": lambda net, h: h / first_columns(h, net.shift.gt(0).sum()).shape[1],
    "gathered": lambda net, h: h / len(positives(h * 0 + net.shift)),
    "plain": lambda net, h: h / len(positives(net.shift)),
    "drawing": lambda net, h: noisy(h) * (2 if net.shift[0] > 0 else 3),
}


@on_ranks(2)
@pytest.mark.parametrize("twist", TWISTS)
@torch.no_grad()
def test_shapes_and_draws_that_the_op_does_not_declare(twist):
    def script():
        net, results = Net(TWISTS[twist]), []
        for column in range(2):
            results += [net(torch.randn(5, 4)) for _ in range(WARM)]
            net.shift[column] = -1
        return results

    assert compare(script).replays


@on_ranks(2)
def test_an_op_that_gives_a_number_is_asked_each_time():
    def script():
        net = Net(lambda net, h: h * tick() / 10)
        with mock.patch.dict(globals(), TICKS=itertools.count()):
            return [net(torch.randn(5, 4)) for _ in range(WARM + 2)]

    assert "tick" in compare(script).refusals[0].reason

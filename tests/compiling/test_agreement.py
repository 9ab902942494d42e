"""Ranks compile when they like, and still notice when they really differ."""

import pytest
import torch
from torch import nn

import globalmode as gm
from tests.compiling.support import Noisy, Recorder, all_compiled, block
from tests.core.support import same, spread
from tests.harness import on_ranks


@on_ranks(2)
def test_ranks_recompile_at_different_times():
    module = Noisy().eval()
    with all_compiled():
        compiled = torch.compile(module, backend=Recorder(), fullgraph=True)
        for step, rows in enumerate([5, 5, 3]):
            if gm.rank() == 0 and step:  # so this rank's last graph is static, and the other's is dynamic
                torch.compiler.reset()
            x = torch.randn(rows, 6)
            gradients = []
            for function, way in (module, "outside"), (compiled, "auto"):
                torch.manual_seed(step)
                with block(way):
                    function(x).square().sum().backward()
                gradients.append([parameter.grad for parameter in module.parameters()])
                module.zero_grad()
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_changing_shapes_and_numbers_until_the_limit():
    def function(x, scale):
        return (x - x.mean(0)) * scale

    backend = Recorder()
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        pytest.warns(UserWarning, match="compiled for 2 shapes"),
    ):
        for rows, scale in (5, 0.5), (5, 1.5), (5, 0.5), (3, 0.5):
            x = torch.randn(rows, 4)
            same(compiled(spread(x), scale), function(x, scale))
    assert len(backend.graphs) == 2


def unequal_weights(x):
    layer = nn.Linear(3, 3)
    nn.init.constant_(layer.weight, gm.rank())
    return torch.compile(layer, backend=Recorder())(x)


def unequal_numbers(x):
    rank = gm.rank()
    return torch.compile(lambda x: x + rank, backend=Recorder())(x)


def unequal_seeds(x):
    torch.manual_seed(gm.rank())
    return torch.compile(lambda x: x + torch.randn(4, 3), backend=Recorder())(x)


@on_ranks(2)
@pytest.mark.parametrize("program", [unequal_weights, unequal_numbers, unequal_seeds])
def test_ranks_that_differ_are_told(program):
    with all_compiled(), pytest.raises(gm.RankMismatchError):
        gm.gather(program(spread(torch.ones(4, 3))))

"""Writes, aliases, graph breaks, and graphs that cannot be compiled in pieces."""

import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import sbp
from tests.compiling.support import Recorder, all_compiled, block
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@on_ranks(2)
def test_writes_reach_inputs_their_bases_and_plain_buffers():
    def update(x, total):
        x[:, 1] += 1
        x.mul_(2)
        total.add_(x.sum(0))
        return x + 1

    base, total = torch.randn(6, 3), torch.ones(3)
    split, kept = spread(base), total.clone()
    with all_compiled():
        same(compiled(update)(split[1:], kept), update(base[1:], total))
    same(split, base)
    assert is_plain(kept)
    torch.testing.assert_close(kept, total)


@on_ranks(2)
def test_results_that_are_views_alias():
    def views(x):
        y = x * 2
        return x.t(), y, y[1:, ::2]

    whole = torch.randn(5, 3)
    split = spread(whole)
    with all_compiled():
        expected, results = views(whole), compiled(views)(split)
    for flipped, _, part in expected, results:
        flipped.add_(1)
        part.zero_()
    same((split, *results), (whole, *expected))


@on_ranks(2)
def test_a_write_through_a_move_reaches_the_plain_tensor():
    def update(x):
        x.to("cpu").add_(1)
        return x * 2

    x = torch.zeros(4)
    with all_compiled(), block("explicit"):
        result = compiled(update)(x)
    same((x, result), (torch.ones(4), torch.full([4], 2.0)))


@on_ranks(2)
def test_views_from_anywhere_in_a_base_share_a_graph():
    whole, backend = torch.randn(4, 6), Recorder()
    split = spread(whole)
    with all_compiled():
        function = compiled(lambda x, y: x.reshape(4, 2, 1).sin() * y, backend=backend)
        for i in range(3):
            same(function(split[:, i : i + 2], split[i, i]), whole[:, i : i + 2, None].sin() * whole[i, i])
    assert len(backend.graphs) == 1


@on_ranks(2)
def test_inputs_that_share_memory_run_op_by_op():
    def update(x, y):
        x.add_(1)
        return x * y

    whole = torch.randn(4, 4)
    split = spread(whole)
    with pytest.warns(UserWarning, match="op by op.*shares memory"):
        same(compiled(update)(split, split.t()), update(whole, whole.t()))


@on_ranks(2)
def test_shapes_that_depend_on_values_run_op_by_op():
    def positive(x):
        return x[x[:, 0] > 0] * x.max().item()

    whole = torch.randn(7, 3)
    with pytest.warns(UserWarning, match="op by op.*depends on a tensor's values"):
        same(compiled(positive)(spread(whole)), positive(whole))


@on_ranks(2)
def test_graph_breaks_and_our_own_functions():
    layer, backend = nn.Linear(3, 3), Recorder()

    def function(x):
        y = layer(x)
        if y.sum() > 0:
            y = -y
        rows = y.to_local().shape[0]
        return layer(y), gm.gather(y), y.sbp, rows

    x = torch.randn(5, 3)
    with all_compiled(), torch.no_grad():
        twice, once, layout, rows = compiled(function, backend=backend, fullgraph=False)(spread(x))
        expected = layer(x) * -layer(x).sum().sign()
    assert is_plain(once)
    same((once, twice), (expected, layer(expected)))
    assert (layout, rows) == ((sbp.split(0),), own_rows(5))
    assert backend.shapes("addmm") == [(own_rows(5), 3)] * 2


@on_ranks(2)
def test_a_block_inside_a_compiled_function():
    layer = nn.Linear(3, 3)

    def function(x):
        with gm.global_mode():
            return layer(x.sin())

    x = torch.randn(5, 3)
    with all_compiled():
        result = compiled(function, fullgraph=False)(x)
    assert result.sbp == (sbp.split(0),)
    same(result, layer(x.sin()))


@on_ranks(2)
def test_plain_graphs_in_a_block_go_straight_to_the_backend_and_take_global_gradients():
    x, other = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3)
    with all_compiled(), block("auto"):
        function = compiled(lambda x: x.sin())
        result = function(x)
        assert is_plain(result)
        (result * spread(other)).sum().backward()
        if gm.rank() == 0:
            function(torch.randn(2, 2))
    assert is_plain(x.grad)
    torch.testing.assert_close(x.grad, x.cos() * other)


@on_ranks(2)
def test_each_block_gets_its_own_graph():
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    with all_compiled(), torch.no_grad():
        function = compiled(layer)
        for _ in range(2):
            with gm.global_mode():
                assert function(x).sbp == (sbp.split(0),)
                with gm.global_mode(False):
                    assert is_plain(function(x))
            assert is_plain(function(x))


@on_ranks(2)
def test_any_cuda_device_is_the_cpu_when_asked():
    def function(x):
        return x.cuda() + x.to("cuda:1") + x.to(0).double() + torch.ones(3, device="cuda")

    with pytest.MonkeyPatch.context() as patch, all_compiled(), block("auto"):
        patch.setenv("GLOBALMODE_DEVICE", "cpu")
        same(compiled(function)(torch.ones(3)), torch.full([3], 4.0, dtype=torch.float64))


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))


@on_ranks(2)
def test_control_flow_runs_op_by_op():
    module, x = Branching(3, 3), torch.randn(5, 3)
    expected = module(x)
    gradient = torch.autograd.grad(expected.sum(), module.weight)[0]
    with pytest.warns(UserWarning, match="op by op.*cond"):
        result = compiled(module)(spread(x))
    (result * spread(torch.ones(5, 3))).sum().backward()
    same((result, module.weight.grad), (expected, gradient))

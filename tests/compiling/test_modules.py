"""Compiled modules give one process's values and gradients, and each rank works on its rows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import sbp
from tests.compiling.support import WAYS, Noisy, Recorder, all_compiled, block, check_training, given
from tests.core.support import own_rows, same, spread
from tests.harness import on_ranks


@on_ranks(2)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", WAYS)
def test_values_draws_and_gradients(way, backend):
    result, log = check_training(Noisy(), [torch.randn(5, 6)], way, backend=backend)
    assert result.sbp == (sbp.split(0),)
    assert log.split_fraction == 1
    assert not log.fallbacks


@on_ranks(2, timeout=280)
def test_inductor_draws_as_in_one_process_although_a_rank_has_no_rows():
    def rows_on_one_rank(x):
        return gm.from_local(x[: 3 * (1 - gm.rank())], gm.placement("cpu"), sbp.split(0))

    _, log = check_training(Noisy(), [torch.randn(3, 6)], "outside", backend="inductor", cut=rows_on_one_rank)
    assert log.own_flops == log.flops * (1 - gm.rank())


@on_ranks(3)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rows", [2, 7])
def test_one_graph_on_this_ranks_rows(way, rows):
    module, x, backend = Noisy().eval(), torch.randn(rows, 6), Recorder()
    torch.manual_seed(1)
    expected = [module(x), module(x)]
    torch.manual_seed(1)
    with all_compiled(), block(way), torch.no_grad():
        compiled = torch.compile(module, backend=backend, fullgraph=True)
        same([compiled(given(way, x)), compiled(given(way, x))], expected)
    assert len(backend.graphs) == 1
    mine = own_rows(rows)
    assert backend.shapes("addmm") == ([(mine, 10), (mine, 4)] if mine else [])
    assert not backend.shapes("as_strided")


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 5)

    def forward(self, images, labels):
        features = F.adaptive_avg_pool2d(F.max_pool2d(self.norm(self.conv(images)).relu_(), 2), 1)
        return F.cross_entropy(self.head(features.flatten(1)), labels)


@on_ranks(2)
@pytest.mark.parametrize("way", ["outside", "auto"])
def test_batch_norm_and_a_loss(way):
    _, log = check_training(Convolutional(), [torch.randn(3, 3, 8, 8), torch.tensor([4, 0, 2])], way)
    assert log.split_fraction == 1
    assert not log.fallbacks


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        return checkpoint(self.layer, self.embedding(tokens), use_reentrant=False)[:, -1] * torch.arange(8.0)


@on_ranks(2)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_checkpointed_attention(backend):
    result, log = check_training(Transformer(), [torch.randint(11, (3, 5))], "auto", backend=backend)
    assert result.sbp == (sbp.split(0),)
    assert log.split_fraction == 1


@on_ranks(2)
def test_guidance_keeps_the_model_split():
    model, x, backend = nn.Linear(6, 6), torch.randn(1, 6), Recorder()

    def step(latents):
        free, guided = model(torch.cat([latents] * 2) * torch.tensor([[1.0], [2.0]])).chunk(2)
        return free + 7 * (guided - free)

    with all_compiled(), torch.inference_mode():
        same(torch.compile(step, backend=backend, fullgraph=True)(spread(x)), step(x))
    assert backend.shapes("addmm") == [(1, 6)]


@on_ranks(2)
def test_flattened_tokens_are_cut_between_samples():
    weight, backend = nn.Parameter(torch.randn(4, 4)), Recorder()

    def project(x):
        return (x.view(-1, 4) @ weight).view(3, 5, 4)

    x = torch.randn(3, 5, 4)
    with all_compiled(), block("auto"), torch.no_grad(), gm.trace() as log:
        result = torch.compile(project, backend=backend, fullgraph=True)(x)
    same(result, project(x))
    assert backend.shapes("mm") == [(5 * own_rows(3), 4)]
    assert not log.collectives


@on_ranks(2)
def test_source_ops_and_moves_take_the_blocks_layout():
    def make(x):
        return torch.randn(5, 3), torch.zeros(4, device="cpu"), x.to("cpu") * 2, torch.tensor(2.0)

    x = torch.randn(3, 2)
    torch.manual_seed(1)
    expected = make(x)
    compiled = torch.compile(make, backend="aot_eager", fullgraph=True)
    for layout in sbp.split(0), sbp.broadcast:
        torch.manual_seed(1)
        with all_compiled(), gm.global_mode(gm.placement("cpu"), layout):
            results = compiled(x)
        same(results, expected)
        assert [result.sbp[0] for result in results] == [layout] * 3 + [sbp.broadcast]


@on_ranks(2)
def test_a_compiled_training_loop_with_a_compiled_optimizer():
    def train(module, x):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        forward, step = (torch.compile(f, backend="aot_eager") for f in (module, optimizer.step))
        for _ in range(3):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            step()
        return list(module.parameters())

    module, x = nn.Sequential(nn.Linear(6, 4), nn.GELU()), torch.randn(5, 6)
    with all_compiled():
        expected = train(copy.deepcopy(module), x)
        with block("auto"):
            torch.testing.assert_close(train(module, x), expected)


@on_ranks(2)
def test_gradients_of_global_inputs_and_autocast():
    module, x = nn.Linear(6, 4), torch.randn(5, 6, requires_grad=True)
    leaf = spread(x.detach()).requires_grad_()
    with all_compiled(), torch.autocast("cpu"):
        expected, result = module(x), torch.compile(module, backend="aot_eager", fullgraph=True)(leaf)
    for output in expected, result:
        output.float().square().sum().backward()
    same(result, expected)
    same(leaf.grad, x.grad)
    assert leaf.grad.sbp == (sbp.split(0),)


@on_ranks(3)
def test_a_placement_that_leaves_a_rank_out():
    check_training(
        Noisy(),
        [torch.randn(5, 6)],
        "outside",
        cut=lambda x: gm.to_global(x, gm.placement("cpu", [2, 0]), sbp.split(0)),
    )


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.t(), x.t() @ grad


class Mixing(nn.Linear):
    """Mixes its rows in many ways."""

    def forward(self, x):
        y = Product.apply(super().forward(x), self.weight)
        picked = y[torch.arange(5).flip(0)] + y[0] + y.diagonal().sum() + y[:, ::5].sum(1, keepdim=True)
        return picked + y.softmax(0) + y.var(0) + (y @ y.t())[:, :1] + torch.multinomial(x.abs(), 1)


@on_ranks(2)
def test_rows_that_meet():
    check_training(Mixing(6, 6), [torch.randn(5, 6)], "auto")

"""The ops that the library serves with code of its own, which must make its tensors on the right device."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import global_mode, sbp
from tests.devices import on_devices
from tests.ops import test_indexing, test_reductions

F = nn.functional
TABLES = test_indexing.CASES | test_reductions.REDUCTIONS
OTHERS = {
    "guidance": lambda x: torch.cat([x] * 2).exp().chunk(2),
    "repeat": lambda x: (x.repeat(2, 1, 1), x.repeat_interleave(2, 0), x.expand(2, -1, -1, -1).flatten(0, 1)),
    "along_rows": lambda x: (x.cumsum(0), x.flip(0), x.roll(1, 0), x.sort(0), x.topk(1, 0)),
    "scatter": lambda x: (x.gather(0, x.argsort(0)), x.scatter_add(1, x.argsort(1), x.exp())),
    "views": lambda x: (
        x[0],
        x[1::2],
        x.diagonal(),
        x.flatten()[::7],
        x.transpose(0, 1).reshape(-1, 3).exp(),
    ),
    "losses": lambda x: (F.mse_loss(x, x.cos()), F.cross_entropy(x, x.argmin(1), label_smoothing=0.1)),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "unique": lambda x: (x > 0).long().unique(return_counts=True),
}
# These also make tensors of their own, on the CPU, where one device would not take them either.
NEED_THE_CPU = {"beams", "write_vector", "masked_scatter"}


def on_cpu(value):
    with global_mode(False):
        return tree_map_only(torch.Tensor, lambda t: (t.device.type, gm.gather(t).detach().cpu()), value)


def assert_same(got, expected, **tolerance):
    got, expected = tree_leaves(on_cpu(got)), tree_leaves(on_cpu(expected))
    assert got[::2] == expected[::2]
    torch.testing.assert_close(got[1::2], expected[1::2], equal_nan=True, **tolerance)


@on_devices(2)
@pytest.mark.parametrize("name", [name for name in TABLES | OTHERS if name not in NEED_THE_CPU])
def test_values_gradients_and_devices_are_one_processs(name):
    def run(x):
        results = tree_leaves((TABLES | OTHERS)[name](x.requires_grad_()))
        outputs = [result.sin().sum() for result in results if result.requires_grad]
        return results, torch.autograd.grad(outputs, x) if outputs else ()

    for rows, layout in ((5, sbp.split(0)), (1, sbp.split(0)), (2, sbp.partial_sum)):
        x = torch.randn(rows, 4, 3, dtype=torch.float64)
        assert_same(run(gm.to_global(x, gm.placement("sim"), layout)), run(x.to("sim")))


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), norm(8), nn.GELU())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


@on_devices(2)
@pytest.mark.parametrize("feature", ["batch_norm", "data_parallel"])
def test_training_with_adamw_and_checkpointing(feature):
    def train(model, block):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1, foreach=True)
        with block:
            for x in batches:
                model(x.to("sim")).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return list(model.state_dict().values())

    model = Net(nn.BatchNorm1d if feature == "batch_norm" else nn.LayerNorm).to("sim")
    batches = torch.randn(3, 5, 4)
    expected = train(copy.deepcopy(model), contextlib.nullcontext())
    with gm.trace() as log:
        got = train(gm.data_parallel(model) if feature == "data_parallel" else model, global_mode())
    assert_same(got, expected, atol=1e-6, rtol=1e-5)
    assert log.split_fraction > 0.9 and not log.fallbacks


@on_devices(2)
@pytest.mark.parametrize("do_sample", [False, True])
def test_generate(do_sample):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    model, prompts = GPT2LMHeadModel(config).to("sim").eval(), torch.randint(3, 20, (3, 4))

    def generate():
        torch.manual_seed(1)
        ids = prompts.to("sim")
        options = {"do_sample": do_sample, "max_new_tokens": 6, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    expected = generate()
    with global_mode(), gm.trace() as log:
        tokens = generate()
    assert_same(tokens, expected)
    assert log.split_fraction > 0.9

"""What only CUDA's kernels demand, on CPU stand-ins that are as strict; and layers on some of the ranks."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from globalmode import sbp
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.spec import make_spec
from tests.core.support import same, spread
from tests.harness import on_ranks

aten = torch.ops.aten


@contextlib.contextmanager
def efficient_attention_stand_in():
    def forward(query, key, value, bias, training, dropout=0.0, causal=False, *, scale=None):
        for name, x in {"query": query, "key": key, "value": value, "attn_bias": bias}.items():
            starts = [x.storage_offset(), *(step for step, size in zip(x.stride()[:-1], x.shape) if size > 1)]
            if x.stride(-1) != 1 or any(start * x.element_size() % 16 for start in starts):
                raise RuntimeError(f"{name} is not correctly aligned: {x.stride()}")
        weights = F.dropout((query @ key.mT + bias).softmax(-1), dropout)
        output = (weights @ value).transpose(1, 2).contiguous().transpose(1, 2)
        seed, offset = (torch.zeros((), dtype=torch.int64) for _ in range(2))
        return output, query.new_empty(*query.shape[:2], 0), seed, offset

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    try:
        yield
    finally:
        library._destroy()


def attend(x, bias, dropout):
    torch.manual_seed(1)
    padded = F.pad(bias, (0, 3))[..., :13].expand(4, 2, 13, 13)  # as torch prepares a mask
    return aten._scaled_dot_product_efficient_attention(x, x, x, padded, False, dropout)[0]


@on_ranks(2)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_attention_gets_an_aligned_mask_and_counts_as_split_only_without_dropout(dim, dropout):
    x, bias = torch.randn(4, 2, 13, 8), torch.randn(4, 2, 13, 13)
    with efficient_attention_stand_in():
        with gm.trace() as log:
            result = attend(spread(x), spread(bias, sbp.split(dim)), dropout)
        same(result, attend(x, bias, dropout))
    assert log.flops == 4 * x.numel() * 13 and log.split_fraction == (0 if dropout else 1)


@on_ranks(2)
def test_a_placeholder_result_may_have_another_dtype_than_its_fake_one():
    """cuDNN's GRU returns an empty cell state in the input's dtype, and the fake kernel one in float32."""
    sharding = spec_of(spread(torch.empty(0), sbp.broadcast)).sharding
    form = make_spec(sharding, torch.float32)
    assert form.conform(torch.empty(0, dtype=torch.float16)).dtype == torch.float32
    with pytest.raises(gm.LayoutError):
        form.conform(torch.empty(1))


@on_ranks(3)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("ranks", [[1], [0, 2]])
def test_a_recurrent_stage_trains_on_its_own_ranks(kind, ranks):
    def step(layer, x):
        output = layer(x)[0]
        return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    layer, x, stage = kind(3, 2), torch.randn(5, 4, 3), gm.placement("cpu", ranks)
    expected = step(layer, x)
    layer, x = gm.to_global((layer, x), stage, sbp.broadcast)
    with gm.trace() as log:
        result = step(layer, x)
    assert not log.collectives
    same(result, expected)

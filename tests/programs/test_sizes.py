"""One program serves many lengths, and notices where the Python would have done otherwise."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from tests.harness import on_ranks
from tests.programs.support import compare

LENGTHS = [3, 5, 6, 7, 8, 4, 2, 9, 12, 1, 10, 4]


class Tokens(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.first, self.second, self.twist = nn.Linear(4, 4), nn.Linear(4, 4), twist

    def forward(self, x, step=0):
        hidden = self.twist(self, self.first(x).sin().cos() + step)
        return self.second(hidden).tanh(), x.shape[1] + 1


def attention(net, h):
    rows, length, _ = h.shape
    heads = h.view(rows, length, 2, -1).transpose(1, 2)
    mask = torch.ones(rows, 1, length, length, dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).reshape(rows, -1, 4)


def remembering(net, h):
    net.rows = h.shape[0]
    return h


OPEN = {
    "attention": attention,
    "flattened": lambda net, h: net.second(h.view(-1, 4)).view(h.shape),
    "positions": lambda net, h: h * torch.arange(h.size(1))[:, None] / (h.size(1) ** 0.5 * h.numel()),
    "sliced": lambda net, h: h[:, h.shape[1] // 2 :] + h[:, -1:],
    "rows by length": lambda net, h: h[: h.shape[1]],
    "length first": lambda net, h: h.reshape(h.shape[1], -1, 4),
    "branch": lambda net, h: h * 2 if h.shape[1] > 8 else h,
    "parity": lambda net, h: F.pad(h, (0, 0, 0, 1)) if h.shape[1] % 2 else h,
    "rows meet": lambda net, h: h - h.mean(0) + h.flatten(0, 1)[-1],
    "dropout": lambda net, h: F.dropout(h) * h.shape[1],
}
FIXED = {
    "remembering": remembering,
    "loop": lambda net, h: sum(h[:, : i + 1].sum(1, keepdim=True) for i in range(h.shape[1])),
    "unbound": lambda net, h: torch.stack(h.unbind(1)[::-1], 1),
    "square root": lambda net, h: h / math.sqrt(h.shape[1]),
    "exact type": lambda net, h: h * (2 if type(h.shape[1]) is int else 3),
    "list": lambda net, h: h * len([0] * h.shape[1]),
    "text": lambda net, h: h * len(f"{h.shape[1]}"),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("twist", [*OPEN, *FIXED])
def test_a_length_that_changes_at_each_call(twist):
    def script():
        net = Tokens((OPEN | FIXED)[twist])
        results = [net(torch.randn(4, length, 4)) for length in LENGTHS]
        sum(result.square().sum() for result, _ in results).backward()
        assert type(getattr(net, "rows", 0)) is int
        return results, [weight.grad for weight in net.parameters()]

    log = compare(script, atol=1e-4, rtol=1e-4)
    if twist in OPEN and twist not in ("rows by length", "length first"):
        assert len(log.replays) >= 3, log.refusals


@on_ranks(2)
def test_a_number_that_changes_at_each_call():
    def script():
        net = Tokens(lambda net, h: h)
        return [net(torch.randn(4, 3, 4), step / 7) for step in range(12)]

    assert len(compare(script).replays) == 8


@on_ranks(2)
def test_arithmetic_is_counted_at_the_size_of_each_call():
    net = Tokens(attention)
    with gm.global_mode(), torch.no_grad():
        for length in LENGTHS[:5]:
            net(torch.randn(4, length, 4))
        with gm.trace() as replayed:
            net(torch.randn(4, 20, 4))
        with gm.trace() as stepped, gm.global_mode(data_parallel=False):
            net(torch.randn(4, 20, 4))
    assert replayed.replays and (replayed.flops, replayed.own_flops) == (stepped.flops, stepped.own_flops)


@on_ranks(2)
def test_a_growing_cache_is_not_recorded_at_each_step():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = nn.Linear(4, 4)

        def forward(self, token, cache):
            cache.keys, cache.seen = torch.cat([cache.keys, self.keys(token)], 1), cache.seen + 1
            return (token @ cache.keys.mT).softmax(-1) @ cache.keys + cache.seen / 10

    def script():
        net, token = Decoder(), torch.randn(4, 1, 4)
        cache = types.SimpleNamespace(keys=torch.randn(4, 2, 4), seen=0)
        for _ in range(30):
            token = net(token, cache).tanh()
        assert type(cache.seen) is int
        return token, vars(cache)

    assert len(compare(script).replays) >= 25

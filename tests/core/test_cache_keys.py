"""Calls that are nearly equal must not be served by each other's cached decisions."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import globalmode as gm
from globalmode import global_mode
from globalmode.comm import agreement
from tests.core.support import same, spread
from tests.harness import on_ranks

NUMBERS = [0, 1, 2, -1, True, False, 1.0, 0.0, 1 + 0j, torch.tensor(0), torch.tensor(1), torch.tensor(2.0)]
SIZES = [1, 2, -1]


def spellings(most):
    """Every way to write up to `most` sizes: as arguments, or as one list, tuple or Size."""
    for count in range(1, most + 1):
        for sizes in itertools.product(SIZES, repeat=count):
            yield from [sizes, (list(sizes),), (sizes,), (torch.Size(sizes),)]


FAMILIES = {
    "reshape": [lambda x, a=a: x.reshape(*a) for a in spellings(3)],
    "repeat": [lambda x, a=a: x.repeat(*a) for a in spellings(4) if -1 not in a],
    "sum": [lambda x, a=a, k=k: x.sum(*a, *k) for a in spellings(2) for k in [(), (True,), (False,)]],
    "subscript": [
        lambda x, i=i: x[i]
        for n in [*NUMBERS[:6], None, ..., *NUMBERS[9:11]]
        for i in [n, [n], (n,), (slice(None), n), slice(n), slice(n, None), (n, n)]
    ],
    "arithmetic": [
        lambda x, f=f, n=n, cast=cast: f(cast(x), n)
        for f in (torch.add, torch.mul, torch.pow, torch.div, torch.eq)
        for cast in (torch.Tensor.abs, torch.Tensor.long, torch.Tensor.bool)
        for n in NUMBERS
    ],
    "numbers as settings": [
        lambda x, f=f, n=n: f(x, n)
        for f in (
            torch.softmax,
            torch.cumsum,
            F.leaky_relu,
            lambda x, n: F.pad(x, (0, n)),
            lambda x, n: F.pad(x, (0, 1), value=n),
            lambda x, n: torch.cat([x, x], n),
            lambda x, n: torch.stack([x, x], dim=n),
            lambda x, n: x.add(x, alpha=n),
            lambda x, n: F.interpolate(x[:, None], scale_factor=n),
            lambda x, n: F.max_pool2d(x[:, None, :, None], (n, 1)),
        )
        for n in NUMBERS
    ],
    "keywords": [
        lambda x: x.clamp(min=0.5),
        lambda x: x.clamp(max=0.5),
        lambda x: x.clamp(None, 0.5),
        lambda x: x.flatten(start_dim=1),
        lambda x: x.flatten(end_dim=1),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: x.div(2, rounding_mode="trunc"),
        lambda x: x.div(2, rounding_mode=None),
    ],
}


def outcome(call, x):
    try:
        return gm.gather(call(x))
    except (RuntimeError, TypeError, IndexError, ValueError):
        return None


@on_ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_call_gives_its_own_answer_after_all_its_neighbours(family):
    whole = torch.tensor([[1.0, -2.0], [3.0, 5.0]])
    x, calls = spread(whole), FAMILIES[family]
    with torch.no_grad():
        valid = [(call, expected) for call in calls if (expected := outcome(call, whole)) is not None]
        assert len(valid) >= 8
        for call, expected in [*valid, *reversed(valid)]:
            same(
                call(x), expected, equal_nan=True, msg=lambda text, call=call: f"{call.__defaults__}: {text}"
            )


def wrapped_again(layer, rows):
    layer.weight = nn.Parameter(layer.weight[:rows])


def given_other_data(layer, rows):
    layer.weight.data = layer.weight.data[:rows]


def restrided(layer, rows):
    layer.weight.as_strided_((rows, 4), (4, 1))


def swapped(layer, rows):
    torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.detach()[:rows]))


@on_ranks(2)
@pytest.mark.parametrize("shrink", [wrapped_again, given_other_data, restrided, swapped])
def test_a_weight_that_shrinks_within_its_storage(shrink):
    layer, x = nn.Linear(4, 16, bias=False), torch.randn(6, 4)
    with torch.no_grad():
        for rows in range(16, 1, -1):
            shrink(layer, rows)
            for _ in range(2):
                same(layer(spread(x)), layer(x))


@on_ranks(2)
def test_a_flattened_batch_that_is_then_transposed_in_place():
    x, weight = torch.randn(3, 2, 5), torch.randn(6, 2)
    with global_mode():
        result = x.view(6, 5).t_() @ weight
    same(result, x.view(6, 5).t() @ weight)


@on_ranks(2)
def test_a_flop_counter_sees_whole_ops_also_once_they_are_cached():
    layer, x = nn.Linear(4, 3), spread(torch.randn(6, 4))
    with torch.no_grad():
        layer(x), layer(x)
        with FlopCounterMode(display=False) as counter:
            layer(x)
    assert counter.get_total_flops() == 2 * 6 * 4 * 3


@on_ranks(2)
def test_weights_that_are_cast_at_every_step_are_compared_once():
    layer, x, noted = nn.Linear(4, 3), torch.randn(6, 4), []
    note_tensor = agreement.note_tensor
    with pytest.MonkeyPatch.context() as patch, global_mode(), torch.no_grad():
        patch.setattr(agreement, "note_tensor", lambda t, what: (noted.append(what), note_tensor(t, what)))
        for _ in range(3):
            layer.to(torch.bfloat16).to(torch.float32)(x)
        assert noted.count("a parameter") == 2
        layer.weight.data = (layer.weight + gm.rank()).to(torch.float64).to(torch.float32)
        with pytest.raises(gm.RankMismatchError, match="a parameter"):
            layer(x)


@on_ranks(2)
def test_each_copy_of_a_refilled_input_buffer_is_compared():
    layer, buffer = nn.Linear(4, 3), torch.ones(6, 4, dtype=torch.float64)
    with global_mode():
        layer(buffer.to(torch.float32)).tolist()
        buffer.numpy()[:] = gm.rank()
        with pytest.raises(gm.RankMismatchError, match="a plain tensor"):
            layer(buffer.to(torch.float32)).tolist()

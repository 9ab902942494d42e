"""Half-precision sums across ranks are added in float32 and rounded once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import same, spread
from tests.harness import on_ranks

EXACT = {"rtol": 0, "atol": 0}


def cancelling(dtype):
    """Columns whose halves overflow float16, or lose their last digit in bfloat16, and sum to 1 or 0."""
    size = 200 if dtype == torch.float16 else 1
    x = torch.cat([torch.full((501, 2), size), torch.full((501, 2), -size)]).to(dtype)
    x[0, 0] += 1
    return x


SUMS = {
    "sum": lambda x: x.sum(),
    "nansum": lambda x: x.nansum(0),
    "sum as half": lambda x: x.float().sum(0, dtype=x.dtype),
    "product": lambda x: x.t() @ torch.ones_like(x),
    "batched product": lambda x: torch.bmm(x.t()[None], torch.ones_like(x)[None]),
    "view": lambda x: x.sum(0)[None].t(),
    "element": lambda x: x.sum(0)[0],
    "scaled": lambda x: -(x.sum(0) * 2).float(),
    "added in place": lambda x: x.sum(0).add_(x.sum(0)),
    "copied": lambda x: copy.deepcopy(x.sum(0)),
    "exposed": lambda x: torch.from_numpy(x.sum(0).view(torch.int16).numpy()),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_terms_that_cancel(dtype):
    whole = cancelling(dtype)
    with torch.no_grad():
        for name, function in [*SUMS.items()] * 2:
            same(
                function(spread(whole)),
                function(whole),
                **EXACT,
                msg=lambda text, name=name: f"{name}: {text}",
            )


@on_ranks(2)
def test_the_sum_stays_partial_and_is_rounded_before_it_is_widened():
    total = spread(torch.ones(1001, dtype=torch.bfloat16)).sum()
    assert total.sbp == (sbp.partial_sum,) and total.to_local().dtype == torch.bfloat16
    assert total.float().item() == 1000


@on_ranks(2)
def test_a_write_to_the_sum_or_to_its_local_piece_is_not_lost():
    x = spread(cancelling(torch.float16))
    total = x.sum(0)
    total[1] = 5
    assert total.tolist() == [1, 5]
    total = x.sum(0)
    total.to_local()[1] = 3
    assert total.tolist() == [1, 6]


@on_ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_that_cancel_and_are_still_summed_in_one_bucket(dtype, autocast):
    x, layer = cancelling(dtype), nn.Linear(2, 2, dtype=torch.float32 if autocast else dtype)
    with global_mode(), torch.autocast("cpu", dtype, enabled=autocast):
        output = layer(x) + F.linear(x, layer.weight)
    with gm.trace() as log:
        output.backward(torch.ones_like(output))
    assert layer.weight.grad.tolist() == [[2, 0]] * 2 and layer.weight.grad.dtype == layer.weight.dtype
    assert len(log.collectives) == 1


@on_ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_partial_sum_keeps_the_sign_of_zero(dtype):
    whole = torch.tensor([-0.0, 0.0, -0.0]).to(dtype)
    for source in whole, spread(whole), gm.to_global(whole, gm.placement("cpu", [1]), sbp.broadcast):
        result = gm.gather(gm.to_global(source, gm.placement("cpu"), sbp.partial_sum))
        assert result.real.signbit().tolist() == [True, False, True]

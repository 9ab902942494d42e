"""Masks and indices into a split dimension."""

import pytest
import torch
from torch import arange, tensor

import globalmode as gm
from globalmode import sbp
from tests.harness import on_ranks
from tests.ops.compare import compare, spread

ROWS = sbp.split(0)


def assigned(x, subscript, value):
    x = x.clone()
    x[subscript] = value
    return x


def columns(x):
    return x[..., 0].argmax(1)


# These need nothing from other ranks, or only a count.
LOCAL = {
    "one_per_row": lambda x: x[arange(len(x)), columns(x)],
    "several_per_row": lambda x: x[arange(len(x))[:, None], x[..., 0].argsort(1)[:, :2]],
    "apart": lambda x: x[arange(len(x)), :, columns(x) % 3],
    "second": lambda x: x.transpose(0, 1)[columns(x), arange(len(x))],
    "from_the_end": lambda x: x[arange(len(x)) - len(x)],
    "beams": lambda x: x.index_select(0, arange(len(x)).repeat_interleave(2)),
    "row_mask": lambda x: x[x[:, 0, 0] > 0],
    "plain_mask": lambda x: x[arange(len(x)) % 2 == 0],
    "token_mask": lambda x: x[x[..., 0] > 0],
    "empty_mask": lambda x: x[x > 99],
    "column_mask": lambda x: x[:, tensor([True, False, True, True])],
    "masked_select": lambda x: x.masked_select(x[..., :1] > 0),
    "nonzero": lambda x: (x > 0).nonzero(),
    "write_per_row": lambda x: assigned(x, (arange(len(x)), columns(x)), x[:, 0] * 2),
    "write_number": lambda x: assigned(x, (arange(len(x)), columns(x)), 7.0),
    "write_mask": lambda x: assigned(x, x[..., 0] > 0, x[x[..., 0] > 0].exp()),
    "write_vector": lambda x: assigned(x, x[..., 0] > 0, arange(3, dtype=x.dtype)),
    "fill_mask": lambda x: assigned(x, x > 0, 0.5),
    "masked_scatter": lambda x: x.masked_scatter((arange(4) < 2)[:, None], x[:, 2:].exp()),
}
OTHERS = {
    "shuffled": lambda x: x[(arange(len(x) + 2) * 5 + 3) % len(x)],
    "sorted": lambda x: x.index_select(0, x[:, 0, 0].argsort()),
    "grid": lambda x: x[columns(x)[:, None].expand(-1, 2) % len(x)],
    "one_row": lambda x: x[tensor([-1]), tensor([0, 2])],
    "no_rows": lambda x: x[tensor([], dtype=torch.long)],
    "mask_and_index": lambda x: x[x[:, 0, 0] > 0, :, tensor([1])],
    "write_shuffled": lambda x: assigned(x, arange(len(x)).flip(0), x.exp()),
    "accumulate": lambda x: x.clone().index_put_((arange(len(x)) // 2,), x.exp(), accumulate=True),
    "masked_scatter_": lambda x: x.clone().masked_scatter_(x > 0, x.exp()),
    "where": lambda x: x[torch.where(x[..., 0] > 0)],
}
CASES = LOCAL | OTHERS


@on_ranks(3)
@pytest.mark.parametrize("name", CASES)
def test_in_every_layout(name):
    for rows in (1, 7):
        for layout in (ROWS, sbp.split(1), sbp.split(2), sbp.partial_sum):
            _, log = compare(CASES[name], [torch.randn(rows, 4, 3, dtype=torch.float64)], [layout])
            assert layout != ROWS or not log.fallbacks


@on_ranks(4)
@pytest.mark.parametrize("name", CASES)
def test_on_other_placements(name):
    x = torch.randn(6, 4, 3, dtype=torch.float64)
    for layout in [(ROWS, sbp.split(1)), (ROWS, ROWS), (sbp.broadcast, ROWS), (ROWS, sbp.partial_sum)]:
        compare(CASES[name], [x], [layout], gm.placement("cpu", [[0, 1], [2, 3]]))
    compare(CASES[name], [x], [ROWS], gm.placement("cpu", [3, 1]))
    compare(
        lambda x: CASES[name](x.flatten(0, 1)),
        [x.view(1, 6, 4, 3).repeat(2, 1, 1, 1).cumsum(0)],
        [sbp.split(1)],
    )


@on_ranks(2)
@pytest.mark.parametrize("name", LOCAL)
def test_rows_stay_where_they_are(name):
    x = spread(torch.randn(41, 4, 3), ROWS)
    with gm.trace() as log:
        result = LOCAL[name](x)
    assert result.sbp == (ROWS,)
    assert all(collective.bytes_sent <= 8 for collective in log.collectives), str(log)


@on_ranks(2)
@pytest.mark.parametrize("name", ["one_per_row", "several_per_row", "token_mask"])
def test_gradients_stay_where_they_are(name):
    _, log = compare(lambda x: LOCAL[name](x).sin(), [torch.randn(41, 4, 3)], [ROWS])
    assert all(collective.bytes_sent <= 8 for collective in log.collectives), str(log)


@on_ranks(2)
def test_results_keep_one_process_strides():
    x = torch.randn(4, 3, 5, 6).contiguous(memory_format=torch.channels_last)
    for subscript in (tensor([0, 1, 3]), tensor([3, 0, 1]), tensor([True, False, True, True])):
        assert spread(x, ROWS)[subscript].stride() == x[subscript].stride()


@on_ranks(2)
def test_heavy_work_evens_out_what_a_mask_left_lopsided():
    x = spread(torch.randn(8, 3), ROWS)
    assert len((x[arange(8) < 4] @ torch.eye(3)).to_local()) == 2


@on_ranks(2)
def test_bad_subscripts_raise_on_every_rank():
    x = spread(torch.randn(4, 3), ROWS)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        x[tensor([0, 4])]
    with pytest.raises(IndexError, match="shape of the mask"):
        x[tensor([True, False])]
    with pytest.raises(RuntimeError, match="shape mismatch"):
        x[tensor([0, 3])] = torch.ones(3, 3)
    with pytest.raises(RuntimeError, match="Number of elements of source"):
        x.masked_scatter(x > -99, torch.ones(5))

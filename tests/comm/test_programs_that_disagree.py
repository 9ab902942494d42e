"""The mistakes that users make, through the public API."""

import os
import time

import pytest
import torch

import globalmode as gm
from globalmode import sbp
from tests.harness import on_ranks

EACH_RANKS_LINE = (
    r"(?s)rank 0: \S*test_programs_that_disagree.py:\d+.*rank 1: \S*test_programs_that_disagree.py:\d+"
)


def rows(value=1.0):
    return gm.to_global(torch.full((4, 3), value), sbp=sbp.split(0))


@on_ranks(2)
def test_one_rank_prints_alone():
    tensor = rows()
    with pytest.raises(gm.RankMismatchError, match=EACH_RANKS_LINE):
        if gm.rank() == 0:
            print(tensor)
        gm.gather(tensor)
    assert tensor.sum().item() == 12


@on_ranks(2)
def test_ranks_read_different_tensors_of_one_size_on_different_lines():
    ones, twos = rows(1), rows(2)
    with pytest.raises(gm.RankMismatchError, match=EACH_RANKS_LINE):
        if gm.rank() == 0:
            ones.tolist()
        else:
            twos.tolist()


@on_ranks(2)
@pytest.mark.parametrize("use", [lambda x: x, lambda x: x + 1], ids=["read", "op"])
def test_ranks_pick_different_tensors_of_one_size_on_one_line(use):
    tensors = rows(1), rows(2)
    with pytest.raises(gm.RankMismatchError):
        use(tensors[gm.rank()]).tolist()


@on_ranks(2)
def test_ranks_run_different_ops():
    tensor = rows()
    with pytest.raises(gm.RankMismatchError):
        (tensor.sin() if gm.rank() else tensor.cos()).tolist()


@on_ranks(2)
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + os.getpid(),
        lambda x: x * time.time_ns() / 1e18,
        lambda x: x + torch.tensor(os.getpid()),
        lambda x: x.clone().fill_(gm.rank()),
        lambda x: x[:, gm.rank()],
        lambda x: x @ torch.randn(3, 3, generator=torch.Generator().manual_seed(gm.rank())),
    ],
    ids=["pid", "clock", "tensor", "fill", "index", "matrix"],
)
def test_host_data_that_differs_meets_a_global_tensor(mix):
    tensor = rows()
    with pytest.raises(gm.RankMismatchError, match=r"gm\.to_global"):
        mix(tensor).tolist()


@on_ranks(2)
def test_an_unseeded_model_is_caught_and_to_global_cures_it():
    torch.manual_seed(gm.rank())
    model, tensor = torch.nn.Linear(3, 2), rows()
    with torch.no_grad():
        with pytest.raises(gm.RankMismatchError, match=r"(?s)equal on all ranks.*gm\.to_global"):
            model(tensor).tolist()
        result = gm.gather(gm.to_global(model)(tensor))
        torch.manual_seed(0)
        torch.testing.assert_close(result, torch.nn.Linear(3, 2)(torch.ones(4, 3)))


@on_ranks(2)
def test_data_may_differ_when_it_enters_through_to_global_or_from_local():
    placement, own = gm.placement("cpu"), torch.tensor([10.0 + gm.rank()])
    assert (gm.to_global(own, placement, sbp.broadcast) + 1).tolist() == [11]
    assert (gm.from_local(own, placement, sbp.split(0)) + 1).tolist() == [11, 12]


@on_ranks(2)
def test_one_rank_may_use_its_piece_or_a_gathered_value_alone():
    tensor = rows()
    whole = gm.gather(tensor)
    if gm.rank() == 0:
        assert tensor.to_local().sum() * 2 == whole.sum()
    assert tensor.sum().item() == 12

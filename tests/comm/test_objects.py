import pytest
import torch

import globalmode as gm
from globalmode.comm import objects
from tests.harness import on_ranks


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("length", [0, 10, 300_000])
def test_all_gather_object_takes_values_of_any_length(length):
    gathered = objects.all_gather_object("x" * length * gm.rank())
    assert gathered == ["x" * length * rank for rank in range(gm.world_size())]


@on_ranks(1, 3)
@pytest.mark.parametrize(
    "make", [lambda rank: None, lambda rank: {"rank": rank}, lambda rank: [rank] * 99_999]
)
def test_broadcast_object_gives_the_value_of_the_source(make):
    last = gm.world_size() - 1
    assert objects.broadcast_object(make(gm.rank()), source=last) == make(last)


@on_ranks(3)
def test_barrier_waits_for_every_rank(tmp_path):
    (tmp_path / str(gm.rank())).touch()
    objects.barrier()
    assert len(list(tmp_path.iterdir())) == 3


@on_ranks(2)
def test_messages_stay_out_of_the_trace():
    with gm.trace() as log, torch.inference_mode():
        objects.all_gather_object(1)
    assert log.collectives == []


def test_a_source_must_exist():
    with pytest.raises(gm.PlacementError, match="rank 1 does not exist"):
        objects.broadcast_object(0, source=1)

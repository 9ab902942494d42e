import numpy as np
import pytest
import torch

import globalmode as gm
from globalmode.comm import startup, world
from tests.harness import on_ranks


@on_ranks(1, 3)
def test_a_placement_has_all_ranks_by_default(world_size):
    assert gm.world_size() == world_size
    assert gm.placement("cpu").ranks == list(range(world_size))
    assert gm.placement(torch.device("cpu"), np.array([[0]])).ranks == [[0]]


@on_ranks(2)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cpu", [0, 2]), r"rank 2 in ranks=\[0, 2\] does not exist: the world size is 2.*-n 3"),
        (("cpu", [1, 1]), "rank 1 is repeated"),
        (("cpu", [-1]), "-1 in ranks"),
        (("gpu",), "'gpu' is not a device type.*'cpu', 'cuda'"),
        (("cuda:1",), "Write 'cuda' and choose devices with ranks"),
        (([0, 1],), r"\[0, 1\] is not a device type"),
    ],
)
def test_a_bad_placement_names_the_value_and_the_way_out(arguments, message):
    with pytest.raises(gm.PlacementError, match=message):
        gm.placement(*arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu(monkeypatch):
    with pytest.raises(gm.PlacementError, match=r"'cuda' needs a GPU.*--device cpu"):
        gm.placement("cuda")
    monkeypatch.setenv("GLOBALMODE_DEVICE", "cpu")
    assert gm.placement("cuda").type == "cpu"
    assert world.local_device("cuda") == torch.device("cpu")


def test_rank_and_size_come_from_the_variables_without_connecting(monkeypatch):
    assert (gm.rank(), gm.world_size()) == (0, 1)
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert (gm.rank(), gm.world_size()) == (5, 8)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE='two' is not a whole number"),
        ({"WORLD_SIZE": "2", "GLOBALMODE_TIMEOUT": "-1"}, "GLOBALMODE_TIMEOUT='-1' is not a time"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "(?s)could not connect.*MASTER_ADDR.*globalmode run"),
    ],
)
def test_bad_variables(monkeypatch, variables, message):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(gm.GlobalModeError, match=message):
        startup.start()

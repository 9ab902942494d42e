"""A script notices nothing of sharded weights."""

import pytest
import torch

import globalmode as gm
from tests.core.support import same
from tests.harness import on_leader, on_ranks
from tests.sharding.scenarios import SCENARIOS

FALL_BACK = ("initialising_and_reading", "tables")  # with `numpy`, `max_norm` and sparse gradients


def compare(name):
    def run(shard):
        torch.manual_seed(0)
        return SCENARIOS[name](shard), torch.rand(())

    expected = run(lambda model: model)
    with gm.trace() as log, gm.global_mode():
        actual = run(gm.shard_weights)
    tolerance = 2e-2 if name == "autocast" else 1e-4
    same(*(_numbers_only(each) for each in (actual, expected)), atol=tolerance, rtol=tolerance)
    assert any("sharded" in collective.detail for collective in log.collectives) or name == "compiled"
    assert log.split_fraction > 0.5 or name == "tables"
    assert not log.fallbacks or name in FALL_BACK, log.fallbacks


def _numbers_only(value):
    return torch.utils._pytree.tree_map_only(str, lambda text: list(text.encode()), value)


@on_ranks(3)
@pytest.mark.parametrize("name", SCENARIOS)
def test_with_every_rank_running(name):
    compare(name)


@on_leader(2)
@pytest.mark.parametrize("name", SCENARIOS)
def test_under_a_leader(name):
    compare(name)

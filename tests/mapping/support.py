"""What the tests of `gm.map` share."""

import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import globalmode as gm
from globalmode.comm import world
from tests.harness import on_leader, on_ranks


def both_ways(cases):
    """Two test classes for a class of cases. Under a leader, a case runs inside `gm.start()`'s block."""
    every_rank = on_ranks(1, 3, timeout=60)(type("TestEveryRank", (cases,), {}))
    return every_rank, on_leader(3, timeout=60)(type("TestLeader", (cases,), {}))


@contextmanager
def as_on_one_rank():
    with world.working_alone():
        yield


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def on_all_ranks(function, folder):
    """`function()` of each rank. An item holds its rank until every rank has one."""
    size, folder = gm.world_size(), Path(folder)

    def meet(_):
        (folder / f"rank{gm.rank()}").touch()
        wait_for(lambda: all((folder / f"rank{rank}").exists() for rank in range(size)))
        return gm.rank(), function()

    folder.mkdir(exist_ok=True)
    results = dict(gm.map(meet, range(size), progress=False))
    return [results[rank] for rank in range(size)]


@contextmanager
def first_rank_warns(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [text in str(each.message) for each in caught] == [True] * (gm.rank() == 0), caught

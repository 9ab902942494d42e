"""Random programs. GLOBALMODE_PROGRAMS sets how many run on each world size; `make fuzz` runs many."""

import os

import pytest

import globalmode as gm
from tests.core.random_ops import run_program
from tests.harness import on_ranks

COUNT, PER_TEST = int(os.environ.get("GLOBALMODE_PROGRAMS", "20")), 10


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("first", range(0, COUNT, PER_TEST))
def test_random_programs_match_one_process(first):
    for seed in range(first, first + PER_TEST):
        run_program(1000 * seed + gm.world_size())

"""The harness must not let a failing rank pass."""

import os
import sys
import time

import pytest

import globalmode as gm
from globalmode.comm import objects
from tests import harness


def fails_on_one_rank():
    assert gm.rank() == 0
    objects.barrier()


def hangs_on_one_rank():
    time.sleep(1000 * gm.rank())


def crashes():
    os._exit(3)


def skips():
    pytest.skip("not today")


def records_its_process(folder):
    (folder / str(os.getpid())).touch()


def test_failures_are_shown_and_the_pool_is_replaced(tmp_path):
    pools = harness.Pools()

    def run(function, limit=60, **arguments):
        pools.run(2, harness.job_for(function, sys.modules[__name__], arguments), limit)

    try:
        run(records_its_process, folder=tmp_path)
        with pytest.raises(pytest.skip.Exception, match="not today"):
            run(skips)
        run(records_its_process, folder=tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        with pytest.raises(
            pytest.fail.Exception, match=r"(?s)rank 1 of 2: did not finish.*hangs_on_one_rank"
        ):
            run(hangs_on_one_rank, limit=1)
        with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1 of 2: Traceback.*assert 1 == 0"):
            run(fails_on_one_rank)
        with pytest.raises(pytest.fail.Exception, match="ended with code 3"):
            run(crashes)
        run(records_its_process, folder=tmp_path)
    finally:
        pools.close()
    assert len(list(tmp_path.iterdir())) == 4
    for file in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(file.name), 0)

"""How programs start and end, in processes of their own and without the launcher's help."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

PRELUDE = """\
import os, signal, sys, time, torch
import globalmode as gm
from globalmode.boxing import box
from globalmode.comm import agreement
from globalmode.layouts import Layout
def summing():
    P = gm.placement("cpu")
    return torch.ones(2), Layout.of(P, [gm.sbp.partial_sum], (2,)), Layout.whole(P, (2,))
"""

# Imports torch once for all ranks, which then end as any Python program does.
FORK_RANKS = """
import json, os, runpy, sys, torch
size, children = int(sys.argv[1]), []
for rank in range(size):
    children.append(os.fork())
    if children[-1] == 0:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOBALMODE_STORE="store")
        os.dup2(os.open(f"output{rank}", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(1, 2)
        runpy.run_path("script.py", run_name="__main__")
        break
else:
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]))
"""


class Ending(NamedTuple):
    codes: list
    outputs: list


def execute(arguments, folder, body, **variables):
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(body).lstrip())
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        return process.communicate(timeout=120)[0], process.returncode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run(tmp_path):
    def run(size, body, **variables):
        output, _ = execute(["-c", FORK_RANKS, str(size)], tmp_path, body, **variables)
        outputs = [(tmp_path / f"output{rank}").read_text() for rank in range(size)]
        return Ending(json.loads(output.splitlines()[-1]), outputs)

    return run


def line(number):
    """Of the body."""
    return f"script.py:{PRELUDE.count(chr(10)) + number}"


def test_ranks_adopt_the_first_ranks_random_state_and_end_quietly(run):
    ending = run(
        3,
        """
        import random, numpy as np
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(gm.rank())
        gm.placement("cpu")
        drawn = random.random(), np.random.rand(), torch.rand(()).item()
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        print(drawn == (random.random(), np.random.rand(), torch.rand(()).item()))
        """,
    )
    assert ending == ([0, 0, 0], ["True\n"] * 3)


def test_the_users_own_group_is_reused_and_may_be_destroyed(run):
    ending = run(
        2,
        """
        import torch.distributed as dist
        rank = int(os.environ.pop("RANK"))
        del os.environ["WORLD_SIZE"], os.environ["GLOBALMODE_STORE"]
        dist.init_process_group("gloo", store=dist.FileStore("own", 2), rank=rank, world_size=2)
        total = box(*summing())
        dist.all_reduce(total)
        dist.destroy_process_group()
        print(gm.rank(), total.tolist())
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert ending == ([0, 0], ["0 [4.0, 4.0]\n", "1 [4.0, 4.0]\n"])


READS_ALONE = """
    arguments = summing()
    if gm.rank() == 0:
        print("the value is", box(*arguments))
    """


def test_a_rank_that_reads_alone_fails_every_rank(run):
    ending = run(3, READS_ALONE)
    assert ending.codes == [1, 1, 1]
    for output in ending.outputs:
        assert "RankMismatchError" in output and "the value is tensor" not in output
        assert f"rank 0: {line(3)}" in output and "ranks 1, 2: the end of the program" in output


def test_a_difference_after_the_last_collective_fails_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    body = """
        box(*summing())
        agreement.note_tensor(torch.tensor(os.getpid()), "a plain tensor")
        """
    output, code = execute([*torchrun, "script.py"], tmp_path, body)
    assert code != 0
    assert "RankMismatchError" in output and output.count(line(2)) >= 2 and "gm.to_global" in output


@pytest.mark.parametrize(
    ("last_step", "code"), [("pass", 0), ("agreement.note('more')", 1), ("box(*summing())", 1)]
)
def test_the_last_rank_to_end_does_the_comparing(run, last_step, code):
    ending = run(
        2,
        f"""
        from globalmode.comm import objects
        agreement.at_exit._PATIENCE = 0.1
        other = objects.all_gather_object(os.getpid())[0]
        while gm.rank() == 1 and os.path.exists(f"/proc/{{other}}"):
            time.sleep(0.01)
        if gm.rank() == 1:
            {last_step}
        """,
    )
    assert ending.codes == [0, code]
    assert ("RankMismatchError" in ending.outputs[1] and line(7) in ending.outputs[1]) == bool(code)


@pytest.mark.parametrize(
    ("death", "code", "cause"),
    [
        ("raise ValueError('bad input')", 1, "rank 1 stopped with ValueError: bad input"),
        ("os.kill(os.getpid(), signal.SIGKILL)", -9, "rank 1 ended"),
    ],
)
def test_a_rank_that_dies_leaves_nobody_waiting(run, death, code, cause):
    ending = run(
        3,
        f"""
        box(*summing())
        if gm.rank() == 1:
            {death}
        box(*summing())
        """,
    )
    assert ending.codes == [1, code, 1]
    assert "globalmode" not in ending.outputs[1]
    for output in ending.outputs[::2]:
        assert "RankLostError" in output and f"{line(4)}: {cause}" in output


def test_an_exit_status_that_all_ranks_share_is_kept(run):
    assert run(2, "box(*summing())\nsys.exit(7)") == ([7, 7], ["", ""])


def test_a_stalled_rank_meets_the_timeout(run):
    ending = run(
        3,
        """
        arguments = summing()
        while gm.rank() == 1 and not all("timed out" in open(f"output{rank}").read() for rank in (0, 2)):
            time.sleep(0.05)
        if gm.rank() != 1:
            box(*arguments)
        """,
        GLOBALMODE_TIMEOUT="2",
    )
    for code, output in zip(ending.codes[::2], ending.outputs[::2]):
        assert code == 1
        assert f"timed out after 2 s in the collective at {line(5)}: rank 1 did not arrive" in output


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_that_one_rank_swallows_after_the_last_collective_fails_the_program(run, failing):
    ending = run(
        2,
        f"""
        gm.placement("cpu")
        try:
            if gm.rank() == {failing}:
                agreement.raise_everywhere(MemoryError("no room"))
        except MemoryError:
            print("caught")
        """,
    )
    assert ending.codes[failing] == 1 and "caught" in ending.outputs[failing]
    assert f"the rows of rank {failing} raised MemoryError('no room')" in ending.outputs[failing]

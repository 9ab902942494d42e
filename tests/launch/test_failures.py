import signal
import subprocess
import sys

import pytest

from globalmode.launch.endings import KEPT_STDERR_BYTES, Ending, RankFiles
from globalmode.launch.launcher.verdict import judge
from tests.launch.support import finish, globalmode, started, state, wait_until, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Rank 1 does something at line 6, while the others wait for it in the collective at line 7.
ONE_RANK = """
import os, signal, sys, time, torch, globalmode as gm
x = gm.to_global(torch.ones(6), gm.placement("cpu"), gm.sbp.split(0))
open(f"{{os.getpid()}}.pid", "w").close()
print("before")
if gm.rank() == 1:
    {}
print(x.tolist())
"""


def pids(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def run_with_rank_one(statement, folder, *options, ranks=2):
    write(folder / "script.py", ONE_RANK.format(statement))
    result = globalmode("run", "-n", ranks, "--report", "out.html", *options, "script.py", cwd=folder)
    assert result.stdout == "before\n", result.stderr
    assert [state(pid) for pid in pids(folder)] == [None] * ranks
    assert not list(folder.glob("*out.html*"))
    return result


@pytest.mark.parametrize("way", ["--leader", "--every-rank"])
def test_exception_on_every_rank_reads_as_under_python(way, tmp_path):
    write(
        tmp_path / "script.py",
        """
        import torch
        import torch.nn.functional as F

        def loss(model):
            try:
                return F.cross_entropy(model(torch.ones(4, 3)), torch.tensor([7, 7, 7, 7]))
            except IndexError as error:
                raise ValueError("bad labels") from error

        print("before")
        loss(torch.nn.Linear(3, 2))
        """,
    )
    plain = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    result = globalmode("run", "-n", 2, way, "script.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (plain.returncode, plain.stdout) == (1, "before\n")

    def without_carets(text):
        return [line for line in text.splitlines() if line.strip(" ^~")]

    assert without_carets(result.stderr) == without_carets(plain.stderr)


@pytest.mark.parametrize("way", ["--leader", "--every-rank"])
def test_an_error_in_one_ranks_rows_is_shown_once(way, tmp_path):
    write(
        tmp_path / "script.py",
        """
        import torch

        torch.nn.Embedding(5, 2)(torch.tensor([[1], [7]]))
        """,
    )
    result = globalmode("run", "-n", 2, way, "script.py", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("Traceback")
    assert result.stderr.count("IndexError") == 1 and "the rows of rank 1" in result.stderr


def test_exception_on_one_rank_hides_the_lost_connections(tmp_path):
    result = run_with_rank_one("raise KeyError('mine')", tmp_path, ranks=3)
    assert result.returncode == 1
    assert result.stderr == (
        "globalmode: rank 1 failed:\n"
        "Traceback (most recent call last):\n"
        f'  File "{tmp_path}/script.py", line 6, in <module>\n'
        "    raise KeyError('mine')\n"
        "KeyError: 'mine'\n"
    )


def test_error_in_a_thread_of_a_hidden_rank_shows(tmp_path):
    statement = "import threading; t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()"
    write(tmp_path / "script.py", ONE_RANK.format(statement))
    result = globalmode("run", "-n", 2, "-q", "script.py", cwd=tmp_path)
    assert result.returncode == 0
    assert result.stderr.startswith("globalmode: a thread failed on rank 1:\nTraceback")
    assert result.stderr.endswith("ZeroDivisionError: division by zero\n")


def test_one_rank_exits_with_its_own_words(tmp_path):
    result = run_with_rank_one("print('disk full', file=sys.stderr); os._exit(5)", tmp_path)
    assert (result.returncode, result.stderr) == (5, "disk full\nglobalmode: rank 1 exited with status 5.\n")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV"])
def test_killed_rank_is_named_with_its_signal(name, tmp_path):
    result = run_with_rank_one(f"os.kill(os.getpid(), signal.{name})", tmp_path)
    assert result.returncode == 128 + getattr(signal, name)
    assert result.stderr.startswith(f"globalmode: rank 1 was killed by {name}")
    assert "Traceback" not in result.stderr
    assert ('script.py", line 6' in result.stderr) == (name == "SIGSEGV")


def test_stalled_rank_meets_the_timeout(tmp_path):
    stall = "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1000)"
    result = run_with_rank_one(stall, tmp_path, "--timeout", 3)
    assert result.returncode == 1
    waiting, stalled = result.stderr.split("globalmode: rank 1 kept the others waiting")
    assert waiting.count("Traceback") == 1
    assert "timed out after 3 s" in waiting and "line 7" in waiting
    assert 'script.py", line 6' in stalled


def test_ranks_that_disagree_are_reported_once(tmp_path):
    result = run_with_rank_one("print((x + 1).sum())", tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == result.stderr.count("RankMismatchError") == 1
    assert "script.py:6" in result.stderr and "script.py:7" in result.stderr


SLEEPER = """
import os, subprocess, sys, time, globalmode
child = subprocess.Popen(["sleep", sys.argv[1]])
try:
    for pid in os.getpid(), child.pid:
        open(f"{pid}.pid", "w").close()
    time.sleep(1000)
finally:
    print("cleaned up")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_to_the_launcher_leaves_nothing(number, tmp_path):
    write(tmp_path / "script.py", SLEEPER)
    (temporary := tmp_path / "tmp").mkdir()
    (report := tmp_path / "out.html").write_text("the last report")
    child_seconds = 0 if number == signal.SIGKILL else 1000  # nobody is left to end a rank's children
    words = ["run", "-n", 2, "--report", report, "script.py", child_seconds]
    with started(*words, cwd=tmp_path, TMPDIR=temporary) as process:
        wait_until(lambda: len(pids(tmp_path)) == 4, process)
        if number == signal.SIGTERM:  # Ctrl-Z and fg on the way
            process.send_signal(signal.SIGTSTP)
            wait_until(lambda: {state(pid) for pid in [process.pid, *pids(tmp_path)]} == {"T"})
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: "T" not in {state(pid) for pid in pids(tmp_path)})
        process.send_signal(number)
        result = finish(process)
    wait_until(lambda: not any(map(state, pids(tmp_path))))
    assert result.returncode == -number
    assert report.read_text() == "the last report"
    assert number == signal.SIGKILL or not list(temporary.glob("globalmode*"))
    if number == signal.SIGINT:
        assert result.stdout == "cleaned up\n"
        assert result.stderr.count("Traceback") == 1 and result.stderr.endswith("KeyboardInterrupt\n")
    else:
        assert result.stderr == ""


def verdict(*endings, lost=()):
    outcome = judge([Ending(rank, *fields) for rank, fields in enumerate(endings)], lost, interrupted=False)
    return outcome.status, outcome.message


def test_the_cause_wins_over_its_consequences():
    echo, stopped, fine = ("echo", 1, 1.0, "lost\n"), ("stopped", 143, 0.0), ("exit", 0, 1.0)
    assert verdict(fine, fine) == (0, "")
    assert verdict(echo, stopped, ("exit", 3, 2.0)) == (3, "globalmode: rank 2 exited with status 3.\n")
    assert verdict(("exit", 1, 2.0, "bye\n"), ("exit", 1, 1.0, "bye\n")) == (1, "bye\n")
    assert verdict(("mismatch", 1, 1.0, "differ\n"), ("error", 1, 2.0, "A\n"))[1].endswith("failed:\nA\n")
    assert verdict(("error", 1, 2.0, "trace\nB\n"), ("error", 1, 1.0, "trace\nA\n")) == (
        1,
        "globalmode: rank 1 failed:\ntrace\nA\nglobalmode: rank 0 also failed: B\n",
    )
    assert verdict(echo, fine) == (1, "lost\nglobalmode: rank 1 had already finished.\n")
    assert verdict(fine, lost=[1]) == (1, "globalmode: lost contact with machine 1; the run was stopped.\n")


def test_hidden_stderr_stays_small(tmp_path):
    files = RankFiles(tmp_path, 1)
    files.stderr.write_text("\r 50%" * KEPT_STDERR_BYTES + "\r100%\nlast words\n")
    files.trim()
    assert files.stderr.read_text() == "100%\nlast words\n"

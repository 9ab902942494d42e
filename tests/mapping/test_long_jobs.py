"""What `gm.map` keeps after an error, Ctrl-C or a lost rank, and how a rerun goes on."""

import json
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

import globalmode as gm
from tests.launch.support import finish, globalmode, started, wait_until, write
from tests.mapping.support import as_on_one_rank, both_ways, on_all_ranks


class Refused(Exception):
    def __init__(self, word, code):
        super().__init__(f"{word} is refused")
        self.code = code


class Cases:
    @pytest.mark.parametrize("is_lazy", [False, True])
    def test_the_first_error_names_its_item_and_keeps_the_rest(self, is_lazy):
        def work(word):
            if word in ("w5", "w6"):
                raise Refused(word, 7)
            return word.upper()

        taken, words = [], [f"w{i}" for i in range(40)]
        with pytest.raises(Refused, match="w5 is refused") as caught:
            taken.extend((gm.imap if is_lazy else gm.map)(work, words, progress=False))
        error = caught.value
        assert error.code == 7 and error.map_position == 5 and "at item 5, 'w5'" in error.__notes__[-1]
        assert len(taken) == 5 * is_lazy
        kept = dict(enumerate(taken)) | error.map_results
        assert kept.keys() >= set(range(5)) and all(kept[i] == f"W{i}" for i in kept)
        assert f"{len(kept)} of the items had finished" in error.__notes__[-1]
        assert gm.map(work, words[:4], progress=False) == ["W0", "W1", "W2", "W3"]

    @pytest.mark.parametrize("kind", [StopIteration, SystemExit, FileNotFoundError])
    def test_an_error_of_another_rank_keeps_its_type_and_its_line(self, tmp_path, kind):
        def work():
            if gm.rank() == gm.world_size() - 1:
                raise kind("no more")

        with pytest.raises(kind, match="no more") as caught:
            on_all_ranks(work, tmp_path)
        assert gm.world_size() == 1 or 'raise kind("no more")' in caught.value.__notes__[0]

    def test_errors_of_the_stream_and_of_pickling(self):
        with pytest.raises(ZeroDivisionError) as caught:
            gm.map(str, (6 // (3 - i) for i in range(9)), progress=False)
        assert caught.value.map_results == {0: "2", 1: "3", 2: "6"} and caught.value.map_position == 3
        with pytest.raises(TypeError, match=r"Each item of gm\.map has to be pickled"):
            gm.map(str, [1, threading.Lock()], progress=False)
        with pytest.raises(TypeError, match=r"Each result of gm\.map has to be pickled"):
            gm.map(lambda i: threading.Lock(), range(4), progress=False)

    def test_a_rerun_does_only_the_rest_with_the_same_draws(self, tmp_path):
        def job(items, log, failing=None, **options):
            def work(i):
                assert i != failing
                (tmp_path / f"{log}-{i}").touch()
                return torch.rand(2) + i

            torch.manual_seed(1)
            return torch.stack([*gm.map(work, items, progress=False, **options), torch.rand(2)])

        def ran(log):
            return {int(file.name.split("-")[1]) for file in tmp_path.glob(f"{log}-*")}

        with as_on_one_rank():
            expected = job(range(12), "alone")
        with pytest.raises(AssertionError):
            job(range(12), "first", failing=5, checkpoint=tmp_path / "kept")
        assert job(range(12), "second", checkpoint=tmp_path / "kept").equal(expected)
        assert ran("first") >= set(range(5)) and ran("second") == set(range(12)) - ran("first")
        job([0, 1, 20, *range(3, 13)], "third", checkpoint=tmp_path / "kept")
        assert ran("third") == {20, 12}
        torch.manual_seed(2)
        with pytest.raises(gm.GlobalModeError, match="seed was 1 when it was made, and is 2 now"):
            gm.map(str, range(12), checkpoint=tmp_path / "kept")


TestEveryRank, TestLeader = both_ways(Cases)


def test_an_unseeded_job_goes_on_with_its_first_draws(tmp_path):
    def job():
        torch.seed()
        return gm.map(lambda x: torch.rand(()).item(), torch.eye(3), checkpoint=tmp_path, progress=False)

    first = job()
    next(tmp_path.glob("000001-*")).unlink()
    assert job() == first and len(list(tmp_path.glob("*.pkl"))) == 3


def test_a_checkpoint_of_other_code_or_of_another_format(tmp_path):
    torch.manual_seed(0)
    gm.map(lambda i: i + 1, range(2), checkpoint=tmp_path, progress=False)
    with pytest.warns(UserWarning, match="the function's code has changed"):
        assert gm.map(lambda i: i + 2, range(3), checkpoint=tmp_path, progress=False) == [1, 2, 4]
    file = tmp_path / "gm-map.json"
    for text, reason in (
        (json.dumps(json.loads(file.read_text()) | {"format": 2}), "format 2"),
        ("{", "damaged"),
    ):
        file.write_text(text)
        with pytest.raises(gm.GlobalModeError, match=reason):
            gm.map(str, range(3), checkpoint=tmp_path)


def stored(item):
    return {"item": item, "draw": torch.rand(2), "net": torch.nn.Linear(2, 1), "generator": torch.Generator()}


@pytest.mark.filterwarnings("ignore:gm.map reuses")
def test_a_checkpoint_of_format_1_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    torch.manual_seed(0)
    first, second = gm.map(lambda item: 1 / 0, ["owl", torch.ones(2)], checkpoint=tmp_path, progress=False)
    torch.manual_seed(0)
    expected, _ = gm.map(stored, ["owl", None], progress=False)
    assert first["draw"].equal(expected["draw"]) and first["net"].weight.equal(expected["net"].weight)
    assert second["item"].tolist() == [1, 1] and type(second["generator"]) is torch.Generator


JOB = """
import os, pathlib, signal, sys, time
import torch
import globalmode as gm

def job(name, trouble):
    def work(i):
        if i >= 4:
            trouble()
        return torch.rand(()).item()

    torch.manual_seed(0)
    try:
        return gm.map(work, range(30), checkpoint=name, progress=False)
    except BaseException as error:
        assert len(error.map_results) == len(list(pathlib.Path(name).glob("*.pkl"))) >= 3 or gm.rank()
        print(name, type(error).__name__, error, *error.__notes__, flush=True)
        raise

def on_follower(number):
    return lambda: os.kill(os.getpid(), number) if gm.rank() == 1 else time.sleep(0.2)

def stall():
    pathlib.Path(f"stalled{gm.rank()}").touch()
    time.sleep(600)
"""


def test_a_leader_outlives_ctrl_c_a_dead_follower_and_a_stopped_one(tmp_path):
    write(tmp_path / "jobs.py", JOB)
    write(
        tmp_path / "script.py",
        """
        import contextlib, signal, time
        import globalmode as gm
        from jobs import job, on_follower, stall

        expected = job("alone", lambda: None)
        kill, stop = on_follower(signal.SIGKILL), on_follower(signal.SIGSTOP)
        troubles = {"ctrl-c": stall, "dead": kill, "stopped": stop}
        for name, trouble in troubles.items():
            gm.start(2, device="cpu")
            if name == "dead":
                assert set(gm.map(lambda _: time.sleep(4) or gm.rank(), "ab", progress=False)) == {0, 1}
            with contextlib.suppress(KeyboardInterrupt, gm.GlobalModeError):
                job(name, trouble)
        gm.stop()
        assert all(job(name, lambda: None) == expected for name in troubles)
        """,
    )
    with started(
        "-Wignore", "script.py", cwd=tmp_path, command=[sys.executable], GLOBALMODE_TIMEOUT=3
    ) as process:
        wait_until(lambda: len(list(tmp_path.glob("stalled*"))) == 2, process)
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert result.returncode == 0, result.stderr
    interrupted, dead, stopped = result.stdout.splitlines()
    assert "KeyboardInterrupt" in interrupted and "4 of the items had finished" in interrupted
    assert "RankLostError rank 1 ended or lost the connection at item" in dead and "SIGKILL" in dead
    assert "RankTimeoutError rank 1 gave no sign of life for 3 s" in stopped and "at item" in stopped


def test_every_rank_keeps_its_results_after_ctrl_c_and_a_dead_rank(tmp_path):
    write(tmp_path / "jobs.py", JOB)
    write(tmp_path / "stalls.py", "from jobs import job, stall\njob('kept', stall)")
    write(tmp_path / "dies.py", "from jobs import job, on_follower\njob('kept', on_follower(9))")
    with started("run", "-n", 2, "stalls.py", cwd=tmp_path) as process:
        wait_until(lambda: len(list(tmp_path.glob("stalled*"))) == 2, process)
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert result.returncode and "4 of the items had finished, and are kept in" in result.stderr
    result = globalmode("run", "-n", 2, "dies.py", cwd=tmp_path)
    assert result.returncode and "rank 1 was killed by SIGKILL" in result.stderr
    assert "gm.map: rank 1 ended or lost the connection at item 4" in result.stderr

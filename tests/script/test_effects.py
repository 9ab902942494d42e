"""Effects happen once, and every rank sees them as one process would."""

import argparse
import collections
import csv
import dataclasses
import datetime
import functools
import gc
import gzip
import io
import json
import logging
import logging.config
import logging.handlers
import os
import pickle
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import globalmode as gm
from globalmode.comm import objects
from globalmode.script import maybe_once, once
from tests.harness import on_ranks


def lag(rank):
    """Hold one rank back, so that a missing meeting shows."""
    if gm.rank() == rank:
        time.sleep(0.1)


def split(rows=5):
    whole = torch.arange(rows * 2.0).view(rows, 2)
    return whole, gm.to_global(whole, gm.placement("cpu"), gm.sbp.split(0))


def is_same_on_all_ranks(value):
    return all(other == value for other in objects.all_gather_object(value))


@on_ranks(1, 3)
def test_once_runs_on_the_first_rank_and_shares_the_result():
    calls = []

    def act(x):
        calls.append(type(x))
        return os.getpid(), x.sum().item()

    with gm.global_mode():
        result = once(act)(split()[1])
    assert is_same_on_all_ranks(result) and result[1] == 45
    if gm.world_size() > 1:
        assert calls == [torch.Tensor] * (gm.rank() == 0)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@on_ranks(2)
def test_global_tensors_are_gathered_wherever_they_lie():
    whole, x = split()
    module = torch.nn.Linear(2, 2)
    module.register_buffer("table", x)
    gm.to_global(module, gm.placement("cpu"), gm.sbp.split(0))
    loop = [x]
    loop.append(loop)
    pair = collections.namedtuple("pair", "a b")
    holder = {"module": module, "loop": loop, "deep": Slotted(pair(1, collections.deque([(x,)])))}

    def read(holder):
        found = [holder["module"].table, holder["loop"][1][0], holder["deep"].value.b[0][0], x]
        assert type(holder["module"].weight) is torch.nn.Parameter
        assert {type(each) for each in found} == {torch.Tensor}
        return found

    assert all(torch.equal(each, whole) for each in once(read)(holder))
    assert loop[0] is x and holder["deep"].value.b[0][0] is x and isinstance(module.weight, gm.GlobalTensor)


@on_ranks(2)
def test_a_function_of_the_script_finds_whole_values_in_its_globals_and_partials():
    whole, x = split()
    names = {"x": x}
    assert once(eval("lambda: [x.tolist() for _ in 'a']", names))() == [whole.tolist()] and names["x"] is x
    assert torch.equal(once(functools.partial(torch.add, x, other=x))(), 2 * whole)


@on_ranks(2)
def test_a_result_that_cannot_travel_is_shared_by_a_handle():
    lock = once(threading.Lock)()
    assert lock.acquire(blocking=False) and lock.locked()


@on_ranks(2)
def test_save_pretrained(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2))
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    gm.to_global(model, gm.placement("cpu"), gm.sbp.split(0))
    maybe_once(model.save_pretrained)(tmp_path / "model")
    torch.testing.assert_close(GPT2Model.from_pretrained(tmp_path / "model").state_dict(), expected)


@on_ranks(2)
def test_a_file_that_argparse_opens(tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=once(argparse.FileType)("a"))
    with parser.parse_args([str(tmp_path / "a")]).out as file:
        file.write("once")
    assert (tmp_path / "a").read_text() == "once"


@on_ranks(2)
def test_a_file_closed_by_the_garbage_collector_needs_no_meeting(tmp_path):
    class Log:
        def __init__(self):
            self.file, self.cycle = once(open)(tmp_path / "a", "w"), self

        def __del__(self):
            self.file.close()

    Log().file.write("text")
    if gm.rank() == 0:
        gc.collect()
    assert split()[1].sum().item() == 45 and (tmp_path / "a").read_text() == "text"
    gc.collect()


@on_ranks(2, 3)
def test_writers(tmp_path):
    from PIL import Image
    from safetensors.torch import load_file, save_file

    os.chdir(tmp_path)
    whole, x = split()
    once(torch.save)({"x": x}, "x.pt")
    once(np.save)("x.npy", x)
    once(save_file)({"x": x}, filename="x.safetensors")
    maybe_once(Image.new("L", (3, 2), gm.rank()).save)("x.png")
    for loaded in torch.load("x.pt")["x"], torch.tensor(np.load("x.npy")), load_file("x.safetensors")["x"]:
        assert type(loaded) is torch.Tensor and torch.equal(loaded, whole)
    assert np.array(Image.open("x.png")).tolist() == [[0] * 3] * 2


@on_ranks(2)
def test_pandas_and_matplotlib(tmp_path):
    import matplotlib.pyplot as plt
    import pandas as pd
    from matplotlib.backends.backend_pdf import PdfPages

    os.chdir(tmp_path)
    frame = pd.DataFrame({"a": [1, 2]})
    for _ in range(2):
        maybe_once(frame.to_csv)("t.csv", mode="a", header=not os.path.exists("t.csv"), index=False)
    assert Path("t.csv").read_text() == "a\n1\n2\n1\n2\n"
    assert maybe_once(frame.a.rename)("b").name == "b"
    plt.switch_backend("agg")
    figure, x = plt.figure(figsize=(1, 1)), split()[1]
    plt.plot(x[:, 0])
    plt.text(x[1, 0], x[4, 0], "read when drawn")
    once(plt.savefig)("f.png")
    with once(PdfPages)("f.pdf") as pages:
        maybe_once(pages.savefig)(figure)
        maybe_once(figure.savefig)(pages, format="pdf")
        assert pages.get_pagecount() == 2
    plt.close(figure)
    assert Path("f.png").read_bytes().startswith(b"\x89PNG") and b"%%EOF" in Path("f.pdf").read_bytes()


@on_ranks(2)
def test_buffers_and_open_files_are_written_on_every_rank(tmp_path):
    whole, x = split()
    buffer = io.BytesIO()
    once(torch.save)(x, buffer)
    with once(open)(tmp_path / "x.pt", "wb") as file:
        once(torch.save)(x, file)
    with once(open)(tmp_path / "x.npy", "w+b") as file:
        once(np.save)(file, x)
        file.seek(0)
        assert np.array_equal(np.load(file), whole)
    buffer.seek(0)
    assert torch.equal(torch.load(buffer), whole) and torch.equal(torch.load(tmp_path / "x.pt"), whole)


@on_ranks(2)
def test_the_users_own_method_runs_on_every_rank(tmp_path):
    class Keeper:
        @torch.no_grad()
        def save(self, path):
            self.saved = path
            with once(open)(path, "a") as file:
                file.write("once")

    keeper = Keeper()
    maybe_once(keeper.save)(tmp_path / "a")
    assert keeper.saved.read_text() == "once"


@on_ranks(2, 3)
def test_open_files(tmp_path):
    os.chdir(tmp_path)
    whole, x = split()
    for row in x:
        with once(open)("t.csv", "a", newline="", encoding="latin-1") as file:
            assert (file.name, file.mode, file.encoding) == ("t.csv", "a", "latin-1")
            csv.writer(file).writerows([["é", "b"]] * (file.tell() == 0) + [row.tolist()])
            file.flush()
            os.fsync(file.fileno())
            assert is_same_on_all_ranks(file.tell())
    rows = "".join(f"{a},{b}\r\n" for a, b in whole.tolist())
    assert Path("t.csv").read_bytes() == f"é,b\r\n{rows}".encode("latin-1")

    with maybe_once(Path("x.pickle").open)("xb") as file:
        lag(0)
        pickle.dump([x], file)
    assert os.path.getsize("x.pickle") and torch.equal(pickle.loads(Path("x.pickle").read_bytes())[0], whole)


@on_ranks(2)
@pytest.mark.parametrize("mode", ["r+", "a+", "w+", "x+"])
def test_files_for_reading_and_writing(tmp_path, mode):
    def use(opener, path):
        with opener(path, mode) as file:
            file.write("new")
            file.seek(0)
            return file.read(), Path(path).name

    own = tmp_path / f"plain{gm.rank()}"
    if mode != "x+":
        own.write_text("old text")
        maybe_once((tmp_path / "shared").write_text)("old text")
    lag(1)
    assert use(once(open), tmp_path / "shared")[0] == use(open, own)[0]
    assert (tmp_path / "shared").read_text() == own.read_text()


@on_ranks(2)
def test_files_that_are_never_closed_can_be_read_back(tmp_path):
    file = once(open)(tmp_path / "log", "w")
    lag(0)
    print("first", file=file, flush=True)
    assert (tmp_path / "log").read_text() == "first\n"

    file = once(open)(tmp_path / "data", "w")
    lag(0)
    json.dump([1], file)
    del file
    assert json.loads((tmp_path / "data").read_text()) == [1]


@on_ranks(2)
def test_archives_and_maps(tmp_path):
    os.chdir(tmp_path)
    for line in "a\n", "b\n":
        with once(gzip.open)("t.gz", "at") as file:
            lag(0)
            file.write(line)
        with once(zipfile.ZipFile)("t.zip", "a") as archive:
            archive.writestr(line[0], line)
            assert archive.filename == "t.zip" and archive.namelist()[0] == "a"
    assert gzip.decompress(Path("t.gz").read_bytes()) == b"a\nb\n"
    with once(tarfile.open)(name="t.tgz", mode="x:gz") as archive:
        archive.add("t.zip")
    with tarfile.open("t.tgz") as archive:
        assert archive.getnames() == ["t.zip"]
    with zipfile.ZipFile("t.zip") as archive:
        maybe_once(archive.extractall)("out")
    assert sorted(os.listdir("out")) == ["a", "b"]

    for mode in "w+", "r+":
        array = once(np.memmap)("m.bin", np.int64, mode, shape=3)
        array += 1
        array.flush()
    assert array.tolist() == np.memmap("m.bin", np.int64, "r").tolist() == [2, 2, 2]


@on_ranks(3)
def test_a_slow_rank_sees_the_disk_as_it_was(tmp_path):
    os.chdir(tmp_path)
    lag(2)
    assert not os.path.exists("out")
    once(os.mkdir)("out")
    maybe_once(Path("out/a").write_text)(f"rank {gm.rank()}")
    moved = maybe_once(Path("out/a").rename)("out/b")
    once(shutil.copy)(moved, "out/c")
    lag(2)
    assert moved.read_text() == "rank 0"
    list(map(once(os.remove), ["out/b"]))
    assert os.listdir("out") == ["c"]


class Picky(Exception):
    def __init__(self, code, text):
        super().__init__(text)


@on_ranks(2)
def test_errors_are_raised_on_every_rank(tmp_path):
    with pytest.raises(FileExistsError) as caught:
        once(os.mkdir)(tmp_path)
    assert caught.value.filename == str(tmp_path)
    with pytest.raises(FileNotFoundError):
        once(open)(tmp_path / "no" / "file", "w")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        once(subprocess.check_call)(["sh", "-c", "exit 3"])
    assert caught.value.returncode == 3
    with pytest.raises(FileNotFoundError):
        once(logging.FileHandler)(tmp_path / "no" / "log")

    def fail():
        raise Picky(1, "does not unpickle")

    with pytest.raises(Exception, match="does not unpickle"):
        once(fail)()


@on_ranks(2)
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_full_disk_is_an_error_on_every_rank(size):
    with pytest.raises(OSError, match="No space"), once(open)("/dev/full", "w") as file:
        file.write("x" * size)
    assert file.closed


@on_ranks(2)
def test_one_ranks_error_is_not_buried(tmp_path):
    """Leaving these blocks would be a meeting, which the other rank does not come to."""
    file, folder = once(open)(tmp_path / "a", "w"), once(tempfile.TemporaryDirectory)()
    with pytest.raises(KeyError), folder:
        if gm.rank() == 1:
            with file:
                raise KeyError
        raise KeyError


@on_ranks(2)
def test_temporary_folders(tmp_path):
    whole, x = split()
    with once(tempfile.TemporaryDirectory)() as folder:
        assert is_same_on_all_ranks(folder)
        once(torch.save)(x, f"{folder}/x.pt")
        lag(1)
        assert torch.equal(torch.load(f"{folder}/x.pt"), whole)
    assert not os.path.exists(folder)

    dropped = once(tempfile.TemporaryDirectory)(dir=tmp_path)
    path = Path(dropped.name, "a")
    maybe_once(path.write_text)("text")
    lag(1)
    assert path.read_text() == "text"
    del dropped
    once(os.mkdir)(tmp_path / "b")
    assert os.listdir(tmp_path) == ["b"]


@on_ranks(3)
@pytest.mark.parametrize("move", [os.replace, shutil.move])
def test_saving_through_a_temporary_file_of_each_ranks_own(tmp_path, move):
    whole, x = split()
    with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
        once(torch.save)(x, file.name)
        assert torch.equal(torch.load(file), whole)
    once(move)(file.name, tmp_path / "x.pt")
    assert os.listdir(tmp_path) == ["x.pt"] and torch.equal(torch.load(tmp_path / "x.pt"), whole)


@on_ranks(2)
def test_saving_through_a_name_with_the_process_id(tmp_path):
    own = tmp_path / f"x.{os.getpid()}"
    once(torch.save)(3, own)
    maybe_once(own.replace)(tmp_path / "x.pt")
    assert os.listdir(tmp_path) == ["x.pt"] and torch.load(tmp_path / "x.pt") == 3


@on_ranks(2)
def test_a_move_removes_only_what_is_temporary(tmp_path):
    own = tmp_path / f"result{gm.rank()}"
    own.write_text("made by hand")
    once(os.rename)(own, tmp_path / "first")
    assert sorted(os.listdir(tmp_path)) == ["first", "result1"]


@on_ranks(2)
def test_programs_run_once(tmp_path):
    done = once(subprocess.run)("echo a >> log; echo $$", shell=True, cwd=tmp_path, capture_output=True)
    assert is_same_on_all_ranks(done.stdout) and (tmp_path / "log").read_text() == "a\n"
    first = once(subprocess.Popen)(["printf", "b\\na\\n"], stdout=subprocess.PIPE)
    with once(subprocess.Popen)(["sort"], stdin=first.stdout, stdout=subprocess.PIPE, text=True) as second:
        assert list(second.stdout) == ["a\n", "b\n"]
    assert (first.wait(), second.returncode) == (0, 0) and is_same_on_all_ranks(second.pid)


@on_ranks(2)
def test_a_database(tmp_path):
    connection = once(sqlite3.connect)(tmp_path / "db")
    with connection:
        connection.execute("create table t (a)")
        connection.cursor().executemany("insert into t values (?)", [(1,), (2,)])
    assert list(connection.execute("select * from t")) == [(1,), (2,)]
    connection.close()


@on_ranks(2)
@pytest.mark.parametrize("way", ["basic", "rotating", "dictionary"])
def test_logging(tmp_path, way):
    path, root = tmp_path / "log", logging.getLogger()
    before = root.handlers[:]
    if way == "basic":
        once(logging.basicConfig)(filename=path, filemode="x", format="%(message)s", force=True)
    elif way == "rotating":
        root.addHandler(once(logging.handlers.RotatingFileHandler)(path, maxBytes=1000, backupCount=1))
    else:
        handlers = {"file": {"class": "logging.FileHandler", "filename": str(path), "mode": "x"}}
        config = {"handlers": handlers, "root": {"handlers": ["file"]}, "disable_existing_loggers": False}
        once(logging.config.dictConfig)({"version": 1, **config})

    class Stamping(logging.Formatter):
        def format(self, record):
            once(datetime.datetime.now)()
            return record.getMessage()

    root.handlers[-1].setFormatter(Stamping())
    try:
        lag(0)
        root.error("sum %.1f", split()[1].sum())
        assert path.read_text() == "sum 45.0\n"
    finally:
        root.handlers[:] = before


@on_ranks(2)
def test_names_made_from_the_clock_agree():
    assert is_same_on_all_ranks((once(datetime.datetime.now)(), once(uuid.uuid4)(), once(os.urandom)(8)))


@on_ranks(2)
def test_effects_in_a_second_thread_are_left_to_the_first_rank(tmp_path):
    def work():
        lag(0)
        once(np.save)(tmp_path / "a.npy", gm.rank())
        with once(open)(tmp_path / "log", "a") as file:
            file.write("once")
        with tempfile.NamedTemporaryFile(suffix=".npy") as own:
            once(np.save)(own.name, 7)
            results.append(np.load(own.name))

    results = []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert (np.load(tmp_path / "a.npy"), (tmp_path / "log").read_text(), results) == (0, "once", [7])


@on_ranks(2)
def test_what_a_pool_wrote_is_there_when_its_block_ends(tmp_path):
    with once(ThreadPoolExecutor)(1) as pool:
        pool.submit(lag, 0)
        pool.submit(maybe_once((tmp_path / "a").touch), exist_ok=False).result()
    assert os.listdir(tmp_path) == ["a"]


@on_ranks(2)
def test_an_effect_on_one_rank_is_a_mismatch(tmp_path):
    x = split()[1]
    with pytest.raises(gm.RankMismatchError):
        once(os.mkdir)(tmp_path / "a") if gm.rank() == 0 else x.tolist()
    assert not (tmp_path / "a").exists()

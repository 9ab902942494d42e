"""Files, folders, databases and logs are written once, and every rank sees the same disk."""

import argparse
import csv
import datetime
import gc
import gzip
import json
import logging
import logging.config
import logging.handlers
import os
import pickle
import shutil
import sqlite3
import tarfile
import tempfile
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import globalmode as gm
from globalmode.script import maybe_once, once
from tests.harness import on_ranks
from tests.script.support import is_same_on_all_ranks, lag, split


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


@on_ranks(2)
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_full_disk_is_an_error_on_every_rank(size):
    with pytest.raises(OSError, match="No space"), once(open)("/dev/full", "w") as file:
        file.write("x" * size)
    assert file.closed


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

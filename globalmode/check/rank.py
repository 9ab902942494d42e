"""What each process of a check runs: the script, in the sandbox, from a fixed random state."""

import json
import os
import random
import runpy
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from globalmode.check import audit_hooks, syscalls
from globalmode.check.journal import Journal
from globalmode.launch import leader
from globalmode.launch.job import Job
from globalmode.launch.rank import main as rank_main

SEED = 0


def main() -> None:
    settings = json.loads(os.environ.pop("GLOBALMODE_CHECK"))
    if settings["syscalls"]:
        syscalls.submit(Path(settings["work"]))
    rank_main.main(partial(_run, settings))


def _run(settings: dict[str, Any], job: Job) -> None:
    work, is_first = Path(settings["work"]), os.environ["RANK"] == "0"
    if is_first:
        rank_main.redirect(1, settings["stdout"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        _share_stdin(work / "stdin")
    if settings["probe"]:
        from globalmode.check.probe import Probe

        Probe(open(settings["probe"] if is_first else os.devnull, "wb", buffering=0)).watch()  # noqa: SIM115
    _seed()
    if not settings["syscalls"]:
        audit_hooks.watch(Journal(work, list(map(Path, settings["folders"]))))
    if settings["rounding"] is not None:
        from globalmode.check.rounding import round_differently

        round_differently(settings["rounding"])
    os.chdir(settings["cwd"])
    os.environ["PWD"] = settings["cwd"]
    is_reference = settings["ranks"] == 1
    if job.is_led:
        leader.start(job, settings["ranks"])
    elif is_reference:
        # Libraries that find torchrun's variables would behave as they do not under python.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    if is_reference and job.device != "cpu":
        _run_untouched(job)
    else:
        rank_main.run_script(job)


def _run_untouched(job: Job) -> None:
    """With no rewriting and no mode, so that a fault of theirs cannot reach both sides."""
    sys.argv = [job.target, *job.args]
    first = os.getcwd() if job.is_module else os.path.dirname(job.target)
    sys.path[: 0 if sys.flags.safe_path else 1] = [first]
    if job.is_module:
        runpy.run_module(job.target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(job.target, run_name="__main__")


def _seed() -> None:
    import numpy as np
    import torch

    random.seed(SEED)
    np.random.seed(SEED)
    torch.manual_seed(SEED)
    # Where an unseeded `default_rng()` gets its entropy.
    vars(np.random.bit_generator)["randbits"] = random.Random(SEED).getrandbits


def _share_stdin(record: Path) -> None:
    """The first run records its input as it arrives, which may be never, and later runs read the record."""
    if record.exists() or os.isatty(0):
        rank_main.redirect(0, record if record.exists() else os.devnull, os.O_RDONLY)
        return
    source, copy = os.dup(0), os.open(record, os.O_WRONLY | os.O_CREAT, 0o600)
    reading, writing = os.pipe()
    os.dup2(reading, 0)

    def relay() -> None:
        with suppress(OSError):
            while chunk := os.read(source, 4096):
                os.write(copy, chunk)
                os.write(writing, chunk)
        os.close(writing)

    threading.Thread(target=relay, daemon=True).start()

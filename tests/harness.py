"""Pools of real rank processes that stay alive across tests.

    @on_ranks(2, 3)
    def test_something(tmp_path):
        assert gm.world_size() in (2, 3)

The body runs on every rank, once for each world size. Its arguments are pickled, so fixtures must be plain
data; parameters may be anything. `conftest.py` hands such tests to `Pools.run`.
"""

import ast
import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest

TIME_LIMIT = 120
START_LIMIT = 120
LEADER = "leader"
_PATIENCE_AFTER_FAILURE = 2

_context = multiprocessing.get_context("forkserver")

# Ranks are forked from a server that has imported torch, and also the slow modules on the right if the
# collected tests have imported the one on the left.
_PRELOADS = {
    "torch.distributed.tensor": ["torch.distributed.tensor"],
    "transformers": ["transformers.modeling_utils"],
    "diffusers": ["diffusers.models.unets.unet_2d_condition", "diffusers.pipelines.pipeline_utils"],
}


def on_ranks(*world_sizes, timeout=TIME_LIMIT, pool=None):
    """Mark a test to run on every rank of a pool of each size, within `timeout` seconds.

    Tests that change a process for good, as by installing a device, name a `pool` to keep to themselves.
    """
    if not world_sizes or not all(isinstance(size, int) and size > 0 for size in world_sizes):
        raise TypeError(f"on_ranks takes world sizes, as in @on_ranks(2, 3), not {world_sizes}")
    return pytest.mark.on_ranks(*world_sizes, timeout=timeout, pool=pool)


def on_leader(*world_sizes, timeout=TIME_LIMIT):
    """Mark a test to run once, on a leader with followers. Global mode is off until it opens a block."""
    return on_ranks(*world_sizes, timeout=timeout, pool=LEADER)


class Job(NamedTuple):
    """A test for a rank to find and call. `arguments` are pickles, or positions in parametrize marks."""

    module: str
    path: str
    qualname: str
    arguments: dict


class Pool:
    """The processes of one world."""

    def __init__(self, size, is_led=False):
        wanted = [module for name, modules in _PRELOADS.items() if name in sys.modules for module in modules]
        _context.set_forkserver_preload(["numpy", "pytest", "torch", "torch._dynamo", *wanted])
        self.folder = tempfile.mkdtemp(prefix="globalmode-pool-")
        self.pipes, self.processes = [], []
        for rank in range(size):
            near, far = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, self.folder, far, is_led))
            process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)
        self._silent = [self.pipes.pop() for _ in range(size - 1 if is_led else 0)]

    def run(self, job, limit):
        """Each rank's (outcome, text)."""
        for pipe in self.pipes:
            with contextlib.suppress(OSError):
                pipe.send(job)
        return self.outcomes(limit)

    def outcomes(self, limit):
        outcomes, deadline, reason = {}, time.monotonic() + limit, f"did not finish within {limit} s"
        while pending := [pipe for rank, pipe in enumerate(self.pipes) if rank not in outcomes]:
            ready = wait(pending, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    outcomes[rank] = pipe.recv()
                except (EOFError, OSError):
                    self.processes[rank].join(5)
                    outcomes[rank] = "failed", f"the process ended with code {self.processes[rank].exitcode}"
                if outcomes[rank][0] != "passed":
                    deadline = min(deadline, time.monotonic() + _PATIENCE_AFTER_FAILURE)
                    reason = "was still running"
        for rank in range(len(self.pipes)):
            if rank not in outcomes:
                outcomes[rank] = "stuck", f"{reason}\n{self._stack(rank)}"
        return outcomes

    def _stack(self, rank):
        with contextlib.suppress(OSError):
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.3)
            return Path(self.folder, f"stack{rank}").read_text()
        return ""

    def close(self):
        for process in self.processes:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # With any DataLoader workers.
            process.kill()
        for process, pipe in zip(self.processes, self.pipes + self._silent):
            process.join()
            pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Pools:
    """A pool for each world size, started when first needed and again after a failure."""

    def __init__(self, is_led=False):
        self._pools, self._is_led = {}, is_led

    def run(self, size, job, limit):
        """Run a job, and fail or skip the current test as the ranks did."""
        is_healthy = False
        try:
            outcomes = {}
            if size not in self._pools:
                self._pools[size] = Pool(size, self._is_led)
                outcomes = self._pools[size].outcomes(START_LIMIT)
            if all(outcome == "passed" for outcome, _ in outcomes.values()):
                outcomes = self._pools[size].run(job, limit)
            kinds = {outcome for outcome, _ in outcomes.values()}
            is_healthy = kinds in ({"passed"}, {"skipped"}, {"xfailed"})
        finally:
            if not is_healthy and size in self._pools:
                self._pools.pop(size).close()
        if "failed" not in kinds:
            for outcome, text in outcomes.values():
                if outcome in ("skipped", "xfailed"):
                    (pytest.skip if outcome == "skipped" else pytest.xfail)(text)
        if kinds != {"passed"}:
            pytest.fail(_report(outcomes, size), pytrace=False)

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


def _report(outcomes, size):
    """Each distinct failure once, in the order of arrival."""
    ranks = {}
    for rank, (outcome, text) in outcomes.items():
        if outcome != "passed":
            ranks.setdefault(text, []).append(rank)
    return "\n".join(
        f"rank {', '.join(map(str, sorted(group)))} of {size}: {text}" for text, group in ranks.items()
    )


def job_for(function, module, arguments):
    """How a rank can make the call `function(**arguments)`."""
    packed = {}
    for name, value in arguments.items():
        try:
            packed[name] = pickle.dumps(value)
        except Exception as error:
            positions = [i for i, candidate in enumerate(_parameters(function, name)) if candidate is value]
            if not positions:
                raise TypeError(f"the argument {name!r} cannot be sent to the ranks: {error}") from None
            packed[name] = positions[0]
    return Job(module.__name__, module.__file__, function.__qualname__, packed)


def _parameters(function, name):
    """The values that the function's parametrize marks list for an argument."""
    for mark in getattr(function, "pytestmark", []):
        if mark.name != "parametrize":
            continue
        names, rows = mark.args[:2]
        is_bare = isinstance(names, str) and "," not in names
        names = [part.strip() for part in names.split(",")] if isinstance(names, str) else list(names)
        if name in names:
            for row in rows:
                values = row.values if isinstance(row, type(pytest.param())) else [row] if is_bare else row
                yield values[names.index(name)]


# What follows runs in the ranks.


def _serve(rank, size, folder, pipe, is_led):
    gc.freeze()  # Each collection would otherwise walk, and so copy, all that the server has imported.
    import faulthandler

    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    stack = os.open(Path(folder, f"stack{rank}"), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stack)
    faulthandler.enable(2)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        GLOBALMODE_STORE=str(Path(folder, "store")),
        OMP_NUM_THREADS="1",
    )
    pipe.send(_outcome(_start, is_led))
    while True:
        pipe.send(_outcome(_run, pipe.recv()))


def _end_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _outcome(function, *args):
    try:
        function(*args)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except pytest.xfail.Exception as xfail:
        return "xfailed", str(xfail)
    except BaseException as error:
        frames = error.__traceback__
        while frames.tb_next is not None and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        return "failed", "".join(traceback.format_exception(type(error), error, frames))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return "passed", ""


def _start(is_led):
    import torch

    import globalmode as gm
    from globalmode.comm import startup

    torch.set_num_threads(1)
    startup.start()
    gc.freeze()  # Collections then neither walk torch's objects nor copy the pages shared with other ranks.
    if is_led:
        gm.start()  # Followers stay in here.
        gm.stop()


def _run(job):
    import numpy as np
    import torch

    from globalmode.comm import agreement, world
    from globalmode.leader import session
    from globalmode.programs import budget

    owner = function = _load(job.module, job.path)
    for name in job.qualname.split("."):
        owner, function = function, getattr(function, name)
    arguments = {
        name: pickle.loads(packed) if isinstance(packed, bytes) else list(_parameters(function, name))[packed]
        for name, packed in job.arguments.items()
    }
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    if not world.is_led:
        agreement.reset()
    budget.FREE_SECONDS = float("inf")  # What is replayed must not depend on the tests that ran before.
    environment, folder = dict(os.environ), os.getcwd()
    try:
        function(*([owner()] if isinstance(owner, type) else []), **arguments)
        session.reports() if world.is_led else agreement.check()  # As at the end of a program.
    finally:
        os.chdir(folder)
        if os.environ != environment:
            os.environ.clear()
            os.environ.update(environment)


def _load(name, path):
    """Import a test module with pytest's assertion messages."""
    if name not in sys.modules:
        from _pytest.assertion.rewrite import rewrite_asserts

        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(name.rpartition(".")[0])
        source = Path(path).read_bytes()
        tree = ast.parse(source, path)
        rewrite_asserts(tree, source, path)
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__, module.__package__ = path, name.rpartition(".")[0]
        try:
            exec(compile(tree, path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

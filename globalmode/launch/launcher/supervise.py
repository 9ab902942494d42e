"""The launcher's side of a run: start the ranks with torch's elastic launcher, and see them end."""

import json
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING

from globalmode.launch.endings import Ending, RankFiles
from globalmode.launch.job import Interrupted, Job
from globalmode.launch.launcher import signals
from globalmode.launch.launcher.verdict import Outcome, judge
from globalmode.launch.rank.entry import start_rank
from globalmode.leader.processes import cores

if TYPE_CHECKING:
    from globalmode.launch.launcher.machines import Machines

POLL_SECONDS = 0.02
CATCH_UP_SECONDS = 5.0
"""After a rank fails, the others may get as far themselves, so that the first rank's output is whole."""
EXIT_SECONDS = 15.0
"""For a rank that is on its way out: `except KeyboardInterrupt`, `finally`, `atexit`."""
KILL_SECONDS = 2


def launch(
    job: Job, *, entry: str = "globalmode.launch.rank.main", env: Mapping[str, str] | None = None
) -> Outcome:
    """Run the job to its end. Each rank calls the `main` of `entry`, with `env` added to its variables."""
    # Read once, at import. The store would log a page of C++ frames for each lost connection.
    with _environment(TORCH_CPP_LOG_LEVEL=os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")):
        from globalmode.launch.launcher.machines import Machines

    ranks = local_ranks(job)
    machines = Machines(job.cluster, ranks, job.timeout)
    with signals.collected() as received, tempfile.TemporaryDirectory(prefix="globalmode-") as folder:
        group = _Group(job, machines, Path(folder), received)
        try:
            group.start(entry, env or {})
            group.wait()
        finally:
            group.stop()
        outcome = group.outcome()
    if received.stops and outcome.status:
        # A script that handles the signal and ends well keeps its exit status, as under python.
        print(outcome.message, end="", file=sys.stderr)
        raise Interrupted(received.stops[0])
    return outcome


def local_ranks(job: Job) -> int:
    """How many ranks the job gets on this machine. It imports torch only to count GPUs."""
    if job.device == "cpu" or (job.device is None and job.ranks is not None):
        return job.local_ranks(0)
    import torch

    return job.local_ranks(torch.cuda.device_count())


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class _Group:
    """The ranks of this machine."""

    def __init__(self, job: Job, machines: "Machines", folder: Path, received: signals.Received) -> None:
        self.job, self.machines, self.folder, self.received = job, machines, folder, received
        first = sum(machines.sizes[: job.cluster.index])
        self.ranks = range(first, first + machines.sizes[job.cluster.index])
        self.files = {rank: RankFiles(folder, rank) for rank in self.ranks}
        self.processes: dict[int, Popen[bytes]] = {}
        self.ended: dict[int, float] = {}
        self._first_finish: float | None = None

    def start(self, entry: str, env: Mapping[str, str]) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
        from torch.distributed.elastic.multiprocessing.api import SubprocessContext

        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        (self.folder / "job.json").write_text(json.dumps(asdict(self.job)))
        shared = self._shared_environment() | dict(env)
        # Torch's own handlers would raise in the middle of starting the processes.
        with _environment(TORCHELASTIC_SIGNALS_TO_HANDLE=""):
            context = start_processes(
                name="globalmode",
                entrypoint=sys.executable,
                args=dict.fromkeys(range(len(self.ranks)), ("-u", start_rank.__file__, self.folder, entry)),
                envs={
                    local: shared | {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local)}
                    for local, rank in enumerate(self.ranks)
                },
                logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
            )
        assert isinstance(context, SubprocessContext)
        self.context = context
        self.processes = {self.ranks[local]: each.proc for local, each in context.subprocess_handlers.items()}

    def _shared_environment(self) -> dict[str, str]:
        import torch

        from globalmode.launch.launcher.machines import interface

        job, machines = self.job, self.machines
        defaults = {
            # Torch's own default leaves hyperthreads out.
            "OMP_NUM_THREADS": max(1, min(cores(), torch.get_num_threads()) // len(self.ranks)),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
            "GLOO_SOCKET_IFNAME": interface(job.cluster),
            "NCCL_SOCKET_IFNAME": interface(job.cluster) if job.cluster.machines == 1 else None,
        }
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "WORLD_SIZE": sum(machines.sizes),
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_RANK": job.cluster.index,
            "GROUP_WORLD_SIZE": job.cluster.machines,
            "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": sum(machines.sizes),
            "MASTER_ADDR": job.cluster.host,
            "MASTER_PORT": machines.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RUN_ID": f"globalmode-{machines.seed}",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "GLOBALMODE_LAUNCHER": os.getpid(),
            "GLOBALMODE_DEVICE": job.device,
            "GLOBALMODE_TIMEOUT": job.timeout,
            "GLOBALMODE_STORE": self.folder / "store" if job.cluster.machines == 1 else None,
        }
        if not os.environ.get("PYTHONHASHSEED", "").isdecimal():
            variables["PYTHONHASHSEED"] = machines.seed
        return {name: str(value) for name, value in variables.items() if value is not None}

    def wait(self) -> None:
        """Return when the ranks have ended, or there is no point in waiting for them any longer."""
        failed_at = interrupted_at = None
        patience = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", EXIT_SECONDS))
        while running := self._running():
            now = time.monotonic()
            if self.received.stops and interrupted_at is None:
                interrupted_at = now
                self._signal(self.received.stops[0])
                self._signal(signal.SIGCONT)
            if failed_at is None and self._something_failed():
                failed_at = now
                self.machines.tell(failing=True)
            if interrupted_at is not None:
                if now - interrupted_at > patience or self.received.stops.count(signal.SIGINT) > 1:
                    return
            elif failed_at is not None:
                leaving = any(self.files[rank].ending.exists() for rank in running)
                if now - failed_at > (patience if leaving else CATCH_UP_SECONDS):
                    return
            elif self._overdue(running):
                return
            if self.received.suspend:
                self._suspend()
            for rank in running:
                self.files[rank].trim()
            time.sleep(POLL_SECONDS)

    def _running(self) -> list[int]:
        for rank, process in self.processes.items():
            if rank not in self.ended and process.poll() is not None:
                self.ended[rank] = time.time()
        return [rank for rank in self.processes if rank not in self.ended]

    def _something_failed(self) -> bool:
        return (
            any(process.returncode for process in self.processes.values())
            or any(files.failed.exists() for files in self.files.values())
            or any("failing" in news for news in self.machines.news.values())
            or bool(self.machines.lost())
        )

    def _overdue(self, running: list[int]) -> bool:
        """Whether a rank is still in its script, --timeout seconds after another one finished."""
        if self._first_finish is None:
            if self.ended or any("endings" in news for news in self.machines.news.values()):
                self._first_finish = time.monotonic()
            return False
        late = self.job.timeout is not None and time.monotonic() - self._first_finish > self.job.timeout
        return late and not all(self.files[rank].ending.exists() for rank in running)

    def _suspend(self) -> None:
        self.received.suspend = False
        self._signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        """Signal each rank and whatever it started."""
        for process in self.processes.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def stop(self) -> None:
        if not self.processes:
            return
        if running := self._running():
            self.machines.tell(failing=True)
            for rank in running:
                self.processes[rank].send_signal(RankFiles.STACK_SIGNAL)
            self._signal(signal.SIGCONT)
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline and not all(self.files[rank].stack_text() for rank in running):
                time.sleep(POLL_SECONDS)
        self.context.close(timeout=KILL_SECONDS)
        if any(process.returncode for process in self.processes.values()):
            self._signal(signal.SIGKILL)  # a killed rank cannot end its DataLoader workers

    def outcome(self) -> Outcome:
        machines = self.machines
        mine = [self.files[r].read(p.returncode, self.ended.get(r)) for r, p in self.processes.items()]
        if any(ending.status for ending in mine):
            machines.tell(failing=True)
        machines.tell(endings=[asdict(ending) for ending in mine])
        # After a failure the other launchers stop their ranks and report within a bounded time.
        deadline = None
        while not all("endings" in news for news in machines.news.values()):
            if deadline is None and self._something_failed():
                deadline = time.monotonic() + CATCH_UP_SECONDS + EXIT_SECONDS
            if self.received.stops or machines.lost() or (deadline and time.monotonic() > deadline):
                break
            time.sleep(POLL_SECONDS)
        news = dict(machines.news)
        machines.close(KILL_SECONDS)
        endings = [Ending(**fields) for each in news.values() for fields in each.get("endings", [])]
        missing = [index for index, each in news.items() if "endings" not in each]
        return judge(endings, missing, interrupted=bool(self.received.stops))

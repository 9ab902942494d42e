"""The followers' processes. This imports no torch, so that they can import theirs while the leader does."""

import _thread
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

MOST_DEFAULT_CPU_RANKS = 4  # each rank holds a copy of the model, and threads use the other cores
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_SHOWN_BYTES = 2000
_PROGRAM = """import importlib, json, sys
sys.path[:] = json.loads(sys.argv[1])
importlib.import_module(sys.argv[2]).main()"""


def cores() -> int:
    """The cores that this process may use, within its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return allowed
    return max(1, min(allowed, quota // period))


def default_ranks(gpus: int) -> int:
    return gpus or min(cores(), MOST_DEFAULT_CPU_RANKS)


class Followers:
    """Ranks 1 and up of a world of `size`. Each calls the `main` of the module `entry`."""

    def __init__(self, size: int, entry: str) -> None:
        self.size = size
        self.folder = tempfile.mkdtemp(prefix="globalmode-")  # Only this user can read or write in it.
        self.on_exit: Callable[[], None] = lambda: None
        """Called, in another thread, when the first of them has ended."""
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._outputs = {rank: tempfile.TemporaryFile() for rank in range(1, size)}  # noqa: SIM115
        self._error: OSError | None = None
        has_started = threading.Event()
        # Linux ends them with the thread that started them. A script that joins all threads must not see it.
        _thread.start_new_thread(self._start_and_watch, (entry, has_started))
        has_started.wait()
        if self._error is not None:
            self.close(0)
            raise self._error

    def _start_and_watch(self, entry: str, has_started: threading.Event) -> None:
        command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps(list(map(str, sys.path))), entry]
        try:
            for rank, output in self._outputs.items():
                self._processes[rank] = subprocess.Popen(
                    [*command, self.folder, str(rank), str(self.size), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # The terminal's signals are the script's.
                )
        except OSError as error:
            self._error = error
        has_started.set()
        while not self.ended() and self._error is None:
            time.sleep(_POLL_SECONDS)
        self.on_exit()
        for process in self._processes.values():
            process.wait()

    def ended(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if process.poll() is not None]

    def post_mortem(self) -> str:
        """How the first follower to fail has ended. The others end quietly when they lose it."""
        deadline = time.monotonic() + 1
        while not (failed := [rank for rank in self.ended() if self._processes[rank].returncode]):
            if time.monotonic() > deadline:
                return ""
            time.sleep(0.01)
        status, output = self._processes[failed[0]].returncode, self._outputs[failed[0]]
        fate = f"exited with status {status}"
        if -status in set(signal.Signals):
            fate = f"was killed by {signal.Signals(-status).name}"
            fate += " (if nobody sent it, the machine ran out of memory)" * (status == -signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _SHOWN_BYTES))
        said = output.read().decode(errors="replace").strip()
        return f"Rank {failed[0]} {fate}." + f" Its last output:\n{said}\n" * bool(said)

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self, patience: float) -> None:
        """Wait that many seconds for them to end, and then kill them."""
        deadline = time.monotonic() + patience
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.wait()
        for output in self._outputs.values():
            output.close()
        self.remove_folder()


def end_with(parent: int) -> None:
    """A parent that is killed outright cannot stop this process, so the kernel is asked to."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit(1)

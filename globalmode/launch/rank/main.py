"""A rank's side of a run: join the others, run the script, and leave word of how it ended."""

import faulthandler
import io
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any, NoReturn

from globalmode.errors import RankLostError, RankMismatchError, RankTimeoutError
from globalmode.launch.endings import Ending, Kind, RankFiles
from globalmode.launch.job import Cluster, Job
from globalmode.launch.report.tally import Tally
from globalmode.launch.tracebacks import format_error
from globalmode.leader.processes import end_with


def run_script(job: Job) -> None:
    import torch

    from globalmode.mode import out_of_memory, sharding
    from globalmode.script import runner

    if job.within_samples is not None:
        os.environ["GLOBALMODE_WITHIN_SAMPLES"] = {"auto": "", "on": "1", "off": "0"}[job.within_samples]
    if job.shards_weights:
        sharding.enable()
    if job.fuse:
        import globalmode_kernels

        globalmode_kernels.fuse_all()
    try:
        is_asked = job.way is not None
        runner.run(job.target, job.args, is_module=job.is_module, is_led=job.is_led, is_asked=is_asked)
    except torch.OutOfMemoryError as error:  # A model may move to its device outside any block.
        out_of_memory.advise(error)
        raise


def main(run: Callable[[Job], None] = run_script) -> NoReturn:
    folder, rank, process = Path(sys.argv[1]), int(os.environ["RANK"]), os.getpid()
    fields = json.loads((folder / "job.json").read_text())
    job = Job(**fields | {"cluster": Cluster(**fields["cluster"])})
    files = RankFiles(folder, rank)
    end_with(int(os.environ.pop("GLOBALMODE_LAUNCHER")))
    if rank:
        redirect(0, os.devnull, os.O_RDONLY)
        if not job.all_output:
            redirect(1, os.devnull, os.O_WRONLY)
            redirect(2, files.stderr, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    stack = os.open(files.stack, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(files.STACK_SIGNAL, stack, all_threads=False)

    tally, thread_errors = Tally(), _watch_threads()
    try:
        followers = _take_part(job, run, tally)
        ending = Ending(rank, "exit", 0, time.time(), tally=tally.to_json(), followers=followers)
    except BaseException as error:
        if os.getpid() != process:  # a child that the script forked
            raise
        ending = _ending(rank, error)
    if os.getpid() == process:
        if not job.all_output:
            ending.thread_error = "".join(thread_errors)
        files.write(ending)
    sys.exit(ending.status)


def _take_part(job: Job, run: Callable[[Job], None], tally: Tally) -> list[Any]:
    """Gives the tallies of the followers that this process has started, as it does in a check."""
    from globalmode.comm import agreement, startup, tracing
    from globalmode.launch.rank import own_group
    from globalmode.leader import session

    startup.connect()
    own_group.allow()
    tracing.listeners.append(tally)
    try:
        run(job)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            startup.mark_failed()
            agreement.leave(error)
            raise
    agreement.leave()
    return session.reports() if job.is_led else []


def _ending(rank: int, error: BaseException) -> Ending:
    now = time.time()
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return Ending(rank, "exit", error.code % 256, now)
        return Ending(rank, "exit", 1, now, f"{error.code}\n")
    if isinstance(error, KeyboardInterrupt):
        return Ending(rank, "interrupt", 128 + signal.SIGINT, now, format_error(error))
    text = _from_own_hook(error) or format_error(error)
    return Ending(rank, _kind(error), 1, now, text, shared_error=repr(error) if _is_shared(error) else "")


def _is_shared(error: BaseException | None) -> bool:
    """Whether the error, or one that was being handled when it was raised, is being raised on all ranks."""
    from globalmode.comm.agreement.exceptions import is_shared

    while isinstance(error, Exception) and not is_shared(error):
        error = error.__context__
    return isinstance(error, Exception)


def _kind(error: BaseException | None) -> Kind:
    from torch.distributed import DistError

    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, RankMismatchError):
            return "mismatch"
        if isinstance(error, RankTimeoutError):
            return "timeout"
        # In a script's own collectives, gloo's failures are RuntimeErrors that name its sources.
        is_gloos = isinstance(error, RuntimeError) and "/gloo/" in str(error)
        if is_gloos or isinstance(error, DistError | RankLostError):
            return "echo"
        error = error.__cause__
    return "error"


def _watch_threads() -> list[str]:
    first: list[str] = []
    show = threading.excepthook

    def hook(caught: threading.ExceptHookArgs) -> None:
        if not first and isinstance(caught.exc_value, Exception):
            first.append(format_error(caught.exc_value))
        show(caught)

    threading.excepthook = hook
    return first


def _from_own_hook(error: BaseException) -> str:
    """What the script's `sys.excepthook` prints, if it set one. Torch's only adds a prefix to each line."""
    if str(getattr(sys.excepthook, "__module__", "")).partition(".")[0] in ("sys", "torch", "globalmode"):
        return ""
    with suppress(Exception), redirect_stderr(io.StringIO()) as printed:
        sys.excepthook(type(error), error, error.__traceback__)
    return printed.getvalue()


def redirect(descriptor: int, path: str | Path, flags: int) -> None:
    opened = os.open(path, flags, 0o600)
    if opened != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)

"""`globalmode run` with a leader: the process that the user started runs the script itself.

Its terminal, signals, debugger and exit status are therefore those of `python`.
"""

import atexit
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from globalmode.launch.job import Job, LaunchError
from globalmode.launch.report.tally import Tally
from globalmode.launch.tracebacks import format_error
from globalmode.leader.processes import Followers


def run(job: Job, ranks: int, finish: Callable[[list[Tally]], None]) -> int:
    """Errors and `SystemExit` pass through. If the script ends well, `finish` is called as Python exits."""
    tally, has_ended_well, process = Tally(), False, os.getpid()

    def at_exit() -> None:
        from globalmode.leader import session

        if not has_ended_well or os.getpid() != process:
            return
        if len(session.last_reports) < ranks - 1:
            print("globalmode: a follower failed during the run, so there is no summary.", file=sys.stderr)
            return
        tally.measure()
        try:
            finish([tally, *map(Tally.from_json, session.last_reports)])
        except LaunchError as error:
            print(f"globalmode: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(2)  # An exit handler has no other way to change the status.

    atexit.register(at_exit)  # First, so that it runs after the script's threads and exit handlers.
    sys.excepthook = _show
    start(job, ranks)

    from globalmode.comm import tracing
    from globalmode.launch.rank.main import run_script

    tracing.listeners.append(tally)
    try:
        run_script(job)
    except SystemExit as exit:
        has_ended_well = exit.code in (None, 0)
        raise
    has_ended_well = True
    return 0


def start(job: Job, ranks: int) -> None:
    for name, value in ("GLOBALMODE_DEVICE", job.device), ("GLOBALMODE_TIMEOUT", job.timeout):
        if value is not None:
            os.environ[name] = str(value)
    followers = Followers(ranks, __name__) if ranks > 1 else None
    try:
        from globalmode.leader import session
    except BaseException:
        if followers is not None:
            followers.close(0)
        raise
    session.launch(followers)


def _show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    print(format_error(error), end="", file=sys.stderr)


def main() -> NoReturn:
    """The program of a follower."""
    from globalmode.comm import tracing
    from globalmode.leader import following

    tracing.listeners.append(tally := Tally())
    following.main(tally.to_json)

"""How a rank ended, and the files through which it tells its launcher."""

import json
import os
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from globalmode.atomic_write import write_atomically

Kind = Literal["exit", "error", "mismatch", "timeout", "echo", "interrupt", "killed", "stopped"]
"""An `echo` is a failed collective, which is what one rank's failure looks like on the others.
A `killed` rank died of a signal; a `stopped` one was still in the script when the launcher ended it."""

KEPT_STDERR_BYTES = 1 << 20
SHOWN_STDERR_LINES = 20


@dataclass
class Ending:
    rank: int
    kind: Kind
    status: int
    time: float
    text: str = ""
    """What python would have printed: a traceback, or the argument of `sys.exit`."""
    stderr: str = ""
    """The last lines of a rank whose stderr was not shown."""
    stack: str = ""
    """faulthandler's dump, from a crash or from just before the launcher stopped the rank."""
    thread_error: str = ""
    """The first uncaught exception of another thread, which does not end a process."""
    shared_error: str = ""
    """The error\'s type and text, if it came from one rank\'s rows and so was raised on all ranks."""
    tally: dict[str, Any] = field(default_factory=dict)
    followers: list[dict[str, Any]] = field(default_factory=list)
    """Their tallies."""


class RankFiles:
    STACK_SIGNAL = signal.SIGURG  # ignored by default, and of no use to a script

    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        self.ending, self.failed, self.stderr, self.stack = (
            folder / f"{rank}.{name}" for name in ("ending", "failed", "stderr", "stack")
        )

    def write(self, ending: Ending) -> None:
        write_atomically(self.ending, json.dumps(asdict(ending)))
        if ending.status:  # the process may linger, waiting for a thread
            self.failed.touch()

    def trim(self) -> None:
        """Hidden progress bars must not fill the disk in a long run."""
        with suppress(OSError):
            if self.stderr.stat().st_size > KEPT_STDERR_BYTES:
                self.stderr.write_text(_tail(self.stderr), errors="replace")

    def stack_text(self) -> str:
        return self.stack.read_text(errors="replace") if self.stack.exists() else ""

    def read(self, returncode: int | None, ended_at: float | None) -> Ending:
        """`ended_at` is None for a rank that the launcher had to end."""
        status = 1 if returncode is None else 128 - returncode if returncode < 0 else returncode
        ending = Ending(**json.loads(self.ending.read_text())) if self.ending.exists() else None
        if ending is None or (status and not ending.status):
            kind: Kind = "stopped" if ended_at is None else "killed" if (returncode or 0) < 0 else "exit"
            ending = Ending(self.rank, kind, status or int(kind == "stopped"), ended_at or 0)
        if ending.status:
            ending.stderr, ending.stack = _tail(self.stderr), self.stack_text()
        return ending


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16384))
        lines = file.read().decode(errors="replace").split("\n")
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in lines]  # a progress bar's last state
    return "".join(f"{line}\n" for line in [line for line in shown if line.strip()][-SHOWN_STDERR_LINES:])

"""Making a whole script run in global mode, with one standard input and one copy of its output."""

import atexit
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import globalmode as gm
from globalmode.comm import objects, startup, world
from globalmode.script import one_rank, project, watching

_is_entered = False
is_launched = False
"""Whether `globalmode run` started this process. It deals with the ranks' output itself."""


def lead() -> None:
    """Run the rest of the program once, in global mode, with followers. On a follower this never returns."""
    if not _is_entered:  # as it is under --every-rank
        gm.start()


def enter_global_mode(name: str) -> None:
    """If `name` is `"__main__"`, run the rest of the program as if under `with global_mode():`."""
    if name != "__main__" or _is_entered or world.in_worker():
        return
    if world.is_led:
        return lead()
    startup.start()  # Exit handlers run last to first, and ours must come before the ranks take their leave.
    if not is_launched:
        project.set_main(getattr(sys.modules["__main__"], "__file__", None))
        if world.rank() != 0:
            _silence()
    stack = ExitStack()
    stack.enter_context(script_mode())
    atexit.register(stack.close)


@contextmanager
def script_mode() -> Iterator[None]:
    global _is_entered
    startup.start()
    watching.start(report=is_launched)
    if one_rank.can_meet():
        _share_input()
    _is_entered, one_rank.has_ended = True, False
    try:
        with gm.global_mode():
            yield
    finally:
        one_rank.has_ended = True
        # A launcher may stop this rank as soon as another has ended.
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()


def _silence() -> None:
    """Only the first rank's output, logs and progress bars show; any rank's traceback or crash does."""
    sys.stdout.flush()
    sink = open(os.devnull, "w", encoding=sys.stderr.encoding, errors="backslashreplace")  # noqa: SIM115
    os.dup2(sink.fileno(), 1)
    hook = sys.excepthook

    def show(*error: Any) -> None:
        sys.stderr = sys.__stderr__
        hook(*error)

    sys.stderr, sys.excepthook = sink, show
    atexit.register(setattr, sys, "stderr", sys.__stderr__)


def _share_input() -> None:
    stdin = sys.stdin
    own = None if stdin is None else (stdin.encoding, stdin.errors, stdin.isatty())
    if settings := objects.broadcast_object(own):
        encoding, errors, is_terminal = settings
        sys.stdin = _Input(io.BufferedReader(_FirstRanksInput(is_terminal), 1 << 16), encoding, errors, "\n")


class _Input(io.TextIOWrapper):
    is_shared = True
    mode = "r"


class _FirstRanksInput(io.RawIOBase):
    name = "<stdin>"

    def __init__(self, is_terminal: bool) -> None:
        self._is_terminal = is_terminal
        # Given descriptor 0, `input()` would read a terminal directly, on one rank only.
        self._descriptor = os.dup(0)

    def fileno(self) -> int:
        return self._descriptor

    def readable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def readinto(self, buffer: Any) -> int:
        def read() -> bytes:
            return os.read(0, len(buffer))

        data = one_rank.run("reading standard input", read) if one_rank.can_meet() else read()
        buffer[: len(data)] = data
        return len(data)

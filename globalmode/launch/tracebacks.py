"""Tracebacks as they would look without globalmode."""

import os
import re
import traceback
from collections.abc import Sequence
from traceback import FrameSummary, StackSummary, TracebackException

from globalmode.errors import GlobalModeError
from globalmode.paths import PACKAGE

COMMAND = os.path.join(PACKAGE, "cli", "__init__.py")
_OVERRIDES = os.path.join(os.sep, "torch", "overrides.py")
# What Python and torch put between the user's code and ours.
_GLUE = re.compile(r"<program>|<frozen (runpy|importlib)|/runpy\.py$|/torch/(overrides|_ops|_compile)\.py$")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def format_error(error: BaseException) -> str:
    described = TracebackException.from_exception(error)
    # An unexpected error that never passed through the user's code is our own bug, and needs our frames.
    is_expected = isinstance(error, GlobalModeError | SyntaxError | KeyboardInterrupt)
    pending = [described] if is_expected or _ordinary(described.stack) else []
    while pending:
        each = pending.pop()
        each.stack = _ordinary(each.stack)
        pending += filter(None, [each.__cause__, each.__context__, *(each.exceptions or [])])
    return "".join(described.format())


def format_dump(dump: str) -> str:
    """The stack in one of faulthandler's dumps, in the form of a traceback."""
    frames = [FrameSummary(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(dump)]
    return "".join(traceback.format_list(_ordinary(frames[::-1])))


def _ordinary(frames: Sequence[FrameSummary]) -> StackSummary:
    if os.environ.get("GLOBALMODE_TRACEBACK") == "full":
        return StackSummary.from_list(frames)
    kept: list[FrameSummary] = []
    for frame in frames:
        # A torch function that hands over to a mode is called again by the mode.
        if frame.filename.endswith(_OVERRIDES) and kept and "handle_torch_function" in (kept[-1].line or ""):
            kept.pop()
        if frame.filename.startswith(PACKAGE) and kept:
            from globalmode._torch.frames import without_interception  # The command line needs no torch.

            kept[-1] = without_interception(kept[-1])
        if frame.filename == COMMAND:  # Before it comes the program that pip has made.
            kept.clear()
        if not frame.filename.startswith(PACKAGE) and not _GLUE.search(frame.filename):
            kept.append(frame)
    return StackSummary.from_list(kept)

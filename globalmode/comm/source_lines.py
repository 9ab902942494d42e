"""Finding the line of the user's program that caused something."""

import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType
from typing import NamedTuple


class SourceLine(NamedTuple):
    """A line of Python."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _folders(*packages: str) -> tuple[str, ...]:
    specs = (importlib.util.find_spec(package) for package in packages)
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


_MACHINERY = _folders("globalmode", "globalmode_kernels", "torch", "numpy")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@lru_cache(maxsize=4096)
def is_machinery(file: str) -> bool:
    """Whether a file belongs to us, torch, NumPy or Python itself."""
    if file.startswith(_MACHINERY) or file.startswith(("<frozen", "<eval_with_key>", "<program>")):
        return True
    return file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file


_source_line = lru_cache(maxsize=4096)(SourceLine)  # A lookup is quicker than making one.


class _Thread(threading.local):
    pinned: SourceLine | None = None


thread = _Thread()


@contextmanager
def pinned(line: SourceLine | None = None) -> Iterator[None]:
    """Keep a line, or the present caller, while generated code runs, whose lines differ between ranks."""
    outer, thread.pinned = thread.pinned, line or caller()
    try:
        yield
    finally:
        thread.pinned = outer


def caller() -> SourceLine:
    """The innermost line that is not machinery. It may lie in a library, such as diffusers."""
    if thread.pinned is not None:
        return thread.pinned
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_machinery(file):
            return _source_line(file, frame.f_lineno)
        frame = frame.f_back
    return SourceLine("<unknown>", 0)

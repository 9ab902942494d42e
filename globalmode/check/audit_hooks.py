"""Announcing a process's changes to files from inside it, where `syscalls` is not available.

Python's audit events cover its own file operations. torch and safetensors write from native code, and are
wrapped. Subprocesses and other native libraries are not seen.
"""

import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any
from urllib.parse import unquote, urlsplit

from globalmode.check.journal import Change, Journal

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# For each event, the paths that it changes: the position of each, that of its dir_fd, and the change.
_EVENTS: dict[str, list[tuple[int, int | None, Change]]] = {
    "open": [(0, None, "write")],
    "os.chmod": [(0, 2, "metadata")],
    "os.chown": [(0, 3, "metadata")],
    "os.link": [(0, 2, "write"), (1, 3, "create")],
    "os.mkdir": [(0, 2, "create")],
    "os.remove": [(0, 1, "remove")],
    "os.removexattr": [(0, None, "metadata")],
    "os.rmdir": [(0, 1, "remove")],
    "os.setxattr": [(0, None, "metadata")],
    "os.symlink": [(1, 2, "create")],
    "os.truncate": [(0, None, "write")],
    "os.utime": [(0, 3, "metadata")],
}
_busy = threading.local()


def watch(journal: Journal) -> None:
    import torch

    def guard(write: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(write)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            _on_event(journal, "open", (args[1] if len(args) > 1 else kwargs.get(name), "w", _WRITING))
            return write(*args, **kwargs)

        return guarded

    sys.addaudithook(functools.partial(_on_event, journal))
    torch.save = torch.serialization.save = guard(torch.save, "f")
    torch.jit.save = guard(torch.jit.save, "f")
    scripted: Any = vars(torch.jit)["RecursiveScriptModule"]
    scripted.save = guard(scripted.save, "f")
    if importlib.util.find_spec("safetensors"):
        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            if hasattr(module := import_module(name), "serialize_file"):
                vars(module)["serialize_file"] = guard(module.serialize_file, "filename")


def _on_event(journal: Journal, event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS and event not in ("os.rename", "shutil.rmtree", "sqlite3.connect"):
        return
    if (event == "open" and not args[2] & _WRITING) or getattr(_busy, "now", False):
        return
    _busy.now = True
    try:
        if event == "os.rename":
            if (source := _path(args, 0, 2)) and (target := _path(args, 1, 3)):
                journal.note_move(source, target)
        elif event == "shutil.rmtree" and (folder := _path(args, 0, 1)):
            journal.note_tree(folder)
        elif event == "sqlite3.connect":
            name = _path(args, 0, None) or ""
            name = unquote(urlsplit(name).path) if name.startswith("file:") else name
            for suffix in ("", "-journal", "-wal", "-shm") if name else ():
                journal.note(name + suffix, "write", follow=True)
        for at, descriptor_at, change in _EVENTS.get(event, ()):
            if path := _path(args, at, descriptor_at):
                journal.note(path, change, follow=change in ("write", "metadata"))
    finally:
        _busy.now = False


def _path(args: tuple[Any, ...], at: int, descriptor_at: int | None) -> str | None:
    is_plain = descriptor_at is None or args[descriptor_at] in (None, -1)
    path = os.fsdecode(args[at]) if is_plain and isinstance(args[at], str | bytes | os.PathLike) else None
    return None if path in ("/dev/stdout", "/dev/stderr") else path

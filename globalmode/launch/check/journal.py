"""Undoing what a script does to files outside its sandbox.

Each process notes a path, and keeps a copy of its file, before it first changes it. Python's audit
events announce its own file operations; torch and safetensors write from native code, and are wrapped.
"""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# For each audit event, the positions of each path that it changes and of that path's dir_fd.
_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "shutil.rmtree": [(0, 1)],
    "sqlite3.connect": [(0, None)],
}
_WRITE_THROUGH_LINKS = {"open", "os.truncate", "sqlite3.connect"}
_TAKE_A_WHOLE_FOLDER = {"os.rename", "shutil.rmtree"}
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "MPLCONFIGDIR")


class Journal:
    def __init__(self, work: Path) -> None:
        self._folder = work / "journal"
        # Downloads and caches are no results, and should serve the next run.
        caches = ["~/.cache", "~/.config", "~/.triton", "~/.cupy", *map(os.environ.get, _CACHE_VARIABLES)]
        caches = [os.path.realpath(os.path.expanduser(path)) for path in caches if path]
        self._exempt = tuple(f"{path}{os.sep}" for path in [work, "/proc", "/sys", *caches])
        self._busy = threading.local()

    def watch(self) -> None:
        import torch

        sys.addaudithook(self._audit)
        torch.save = torch.serialization.save = self._guard(torch.save, 1, "f")
        torch.jit.save = self._guard(torch.jit.save, 1, "f")
        scripted: Any = vars(torch.jit)["RecursiveScriptModule"]
        scripted.save = self._guard(scripted.save, 1, "f")
        if importlib.util.find_spec("safetensors"):
            for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
                if hasattr(module := import_module(name), "serialize_file"):
                    vars(module)["serialize_file"] = self._guard(module.serialize_file, 1, "filename")

    def _guard(self, write: Callable[..., Any], position: int, name: str) -> Callable[..., Any]:
        @functools.wraps(write)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            self._audit("open", (args[position] if len(args) > position else kwargs.get(name), "w", _WRITING))
            return write(*args, **kwargs)

        return guarded

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not args[2] & _WRITING):
            return
        if getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            for at, descriptor_at in _EVENTS[event]:
                descriptor = None if descriptor_at is None else args[descriptor_at]
                if isinstance(args[at], str | bytes | os.PathLike) and descriptor in (None, -1):
                    folder, name = os.path.split(os.fsdecode(args[at]).rstrip(os.sep))
                    path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
                    self._keep(path, event in _TAKE_A_WHOLE_FOLDER)
                    if event in _WRITE_THROUGH_LINKS and os.path.islink(path):
                        self._keep(os.path.realpath(path))
            if event == "os.rename" and os.path.isdir(args[0]) and args[2] == args[3] == -1:
                source, target = (Path(os.path.realpath(os.fsdecode(path))) for path in args[:2])
                for each in source.rglob("*"):
                    self._keep(str(target / each.relative_to(source)))
        finally:
            self._busy.now = False

    def _keep(self, path: str, with_contents: bool = False) -> None:
        if f"{path}{os.sep}".startswith((*self._exempt, "/dev/")) or "__pycache__" in path:
            return
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        if os.path.lexists(path) and not (is_folder or os.path.islink(path) or os.path.isfile(path)):
            return  # a pipe or a socket
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        if not entry.exists():
            with open(self._folder / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not entry.exists():
                    _back_up(path, entry, is_folder)
        if is_folder and with_contents:
            for name in os.listdir(path):
                self._keep(os.path.join(path, name), with_contents)


def _back_up(path: str, entry: Path, is_folder: bool) -> None:
    """An entry is a folder with a link `path` and, if something was there, its copy `before`."""
    draft = entry.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    (draft / "path").symlink_to(path)
    if is_folder:
        (draft / "before").mkdir()
        shutil.copymode(path, draft / "before")
    elif os.path.lexists(path):
        shutil.copy2(path, draft / "before", follow_symlinks=False)
    draft.rename(entry)


def undo(journal: Path, spare: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Put every noted path back. Returns the written paths with their copies in `spare`, and the removed."""
    entries = [entry for entry in journal.iterdir() if entry.is_dir() and not entry.suffix]
    backups = sorted(((entry / "path").readlink(), entry / "before") for entry in entries)
    written: dict[Path, Path] = {}
    removed = []
    spare.mkdir(parents=True, exist_ok=True)
    for path, before in reversed(backups):
        if _is_plain_file(path):
            if _is_plain_file(before) and _stamp(path) == _stamp(before):
                continue  # the write never happened
            written[path] = Path(shutil.copy2(path, spare / str(len(written))))
            if not _is_plain_file(before):
                path.unlink()
        elif path.is_symlink():
            path.unlink()
        elif path.is_dir():
            if not before.is_dir():
                with suppress(OSError):  # it holds files that nobody announced, which may not be the script's
                    path.rmdir()
        elif _is_plain_file(before):
            removed.append(path)
    for path, before in backups:
        if before.is_symlink():
            path.symlink_to(before.readlink())
        elif before.is_dir():
            path.mkdir(before.stat().st_mode, parents=True, exist_ok=True)
        elif before.exists() and (path in written or not path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(before, path)  # in place, which keeps the owner and hard links
    return written, removed


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns

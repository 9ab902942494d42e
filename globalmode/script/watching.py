"""Watching, through Python's audit events, the files that the program touches.

This makes ranks wait before they read a file that one of them is still writing, knows which temporary
paths are a rank's own, and under `globalmode run` reports the writes that were not converted.
"""

import gc
import linecache
import os
import re
import sys
import threading
import weakref
from collections.abc import Hashable
from types import FrameType
from typing import Any

from globalmode import _torch
from globalmode.comm import objects, world
from globalmode.comm.source_lines import SourceLine
from globalmode.script import one_rank, project

_WRITING = os.O_WRONLY | os.O_RDWR
_PATH_AT = {"open": 0, "os.mkdir": 0, "os.remove": 0, "os.rmdir": 0, "os.truncate": 0, "shutil.rmtree": 0}
_PATH_AT |= {"os.rename": 1, "os.link": 1, "os.symlink": 1}
_COMMAND_AT = {"subprocess.Popen": 1, "os.system": 0}
_TEMPORARY = ("tempfile.mkstemp", "tempfile.mkdtemp")
_EVENTS = frozenset({*_PATH_AT, *_COMMAND_AT, *_TEMPORARY})
# Caches and locks are made to be shared by processes.
_NOT_OUTPUT = re.compile(
    r"^/(dev|proc)/|/(__pycache__|\.cache|\.config|\.locks|\.triton|torchinductor_[^/]*)(/|$)|\.lock$"
)
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "MPLCONFIGDIR")
_SELF_SERVING = re.compile(
    r"^<frozen importlib|/(tempfile\.py|multiprocessing/\w+\.py|logging/handlers\.py)$"
)
_OPT_OUT = re.compile(r"#\s*globalmode:\s*skip")

_is_watching = _is_reporting = False
_unsettled: dict[str, list["weakref.ref[Any]"]] = {}
_temporary: dict[str, bool] = {}
"""The paths that `tempfile` made or that ranks named differently, and whether each is this rank's alone."""
_reported: set[SourceLine] = set()


def start(*, report: bool = False) -> None:
    global _is_watching, _is_reporting
    if one_rank.is_only_rank():
        return
    if report and world.rank() == 0 and not _is_reporting:
        _is_reporting = True
        _torch.before_saving(lambda name: _on_event("open", (name, "w", os.O_WRONLY)))
    if not _is_watching:
        _is_watching = True
        sys.addaudithook(_on_event)
        one_rank.on_different_places.append(_on_own_place)
        gc.callbacks.append(one_rank.on_garbage_collection)


def unsettle(path: str, writer: object = None) -> None:
    """Until further notice, ranks meet before they read `path`. Without a `writer`, they meet once."""
    start()
    writers = _unsettled.setdefault(os.path.realpath(path), [])
    if writer is not None:
        writers.append(weakref.ref(writer))


def forget(path: str, writer: object) -> None:
    """All ranks have seen `writer` closed."""
    path = os.path.realpath(path)
    if others := [ref for ref in _unsettled.pop(path, ()) if ref() is not writer]:
        _unsettled[path] = others


def settle(path: str) -> None:
    """Meet, and stop meeting for `path` if no rank has it open any more."""
    path = os.path.realpath(path)
    with one_rank.busy():
        is_open = any(_is_open(ref()) for ref in _unsettled.get(path, ()))
        if not any(objects.all_gather_object(is_open)):
            _unsettled.pop(path, None)


def is_private(path: str) -> bool:
    """Whether `path` is, or lies in, a temporary path that only this rank knows."""
    return bool(_temporary.get(_temporary_root(path)))


def _temporary_root(path: str) -> str:
    while path not in _temporary and (parent := os.path.dirname(path)) != path:
        path = parent
    return path


def _is_open(writer: object) -> bool:
    return writer is not None and not getattr(writer, "closed", False)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    if event in _TEMPORARY:
        _temporary[os.path.abspath(os.fsdecode(args[0]))] = not one_rank.is_busy()
    elif one_rank.is_busy() or (event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)):
        return  # The second is a step of `rmtree`, which has an event of its own.
    elif event in _COMMAND_AT:
        if _is_reporting:
            _report(f"runs {args[_COMMAND_AT[event]]!r}", sys._getframe(1), only_direct=True)
    elif isinstance(path := args[_PATH_AT[event]], str | bytes | os.PathLike):
        if event == "open" and not args[2] & _WRITING:
            if _unsettled and os.path.realpath(os.fsdecode(path)) in _unsettled and one_rank.can_meet():
                settle(os.fsdecode(path))
        elif _is_reporting and _is_output(event, os.path.abspath(os.fsdecode(path))):
            verb = "writes" if event == "open" else f"calls {event} on"
            _report(f"{verb} {os.fsdecode(path)!r}", sys._getframe(1), only_direct=False)


def _is_output(event: str, path: str) -> bool:
    caches = tuple(os.path.abspath(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name))
    if _NOT_OUTPUT.search(path) or path.startswith(caches) or is_private(path):
        return False
    return os.path.isdir(path) != (event == "os.mkdir") if event in ("os.mkdir", "os.rmdir") else True


def _report(action: str, frame: FrameType, *, only_direct: bool) -> None:
    message = (
        f"every rank {action}, as the rewriter did not recognise this write. Convert the project with "
        "`globalmode rewrite --write` and wrap the call in gms.once(...), or mark it `# globalmode: skip`."
    )
    _say(frame, message, only_direct)


def _on_own_place(place: Hashable) -> None:
    """A name made from a process id, say."""
    words = place if isinstance(place, tuple) else (place,)
    paths = (path for word in words for path in re.findall(r"/[^\s'\"]+", str(word)))
    if any(_temporary_root(path) in _temporary for path in paths):
        return
    if _is_reporting:
        message = f"ranks name different things here, so each acts on its own ({place!r})."
        _say(sys._getframe(), message, only_direct=False)
    if isinstance(place, str):
        _temporary[place] = True


def _say(frame: FrameType, message: str, only_direct: bool) -> None:
    with one_rank.busy():
        source = _users_line(frame, only_direct)
        if source is None or source in _reported or _OPT_OUT.search(linecache.getline(*source)):
            return
        _reported.add(source)
        print(f"globalmode: {source}: {message}", file=sys.__stderr__, flush=True)


def _users_line(frame: FrameType | None, only_direct: bool) -> SourceLine | None:
    """The innermost line of the project, unless what happens is a library's housekeeping."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.endswith(".py") and project.owns(file):
            return SourceLine(file, frame.f_lineno)
        if _SELF_SERVING.search(file) or (
            only_direct and not file.endswith(("subprocess.py", "os>", "os.py"))
        ):
            return None
        frame = frame.f_back
    if threading.current_thread() is threading.main_thread():
        return None
    # A pool's thread runs a library's function: the script is where it handed that over, or waits for it.
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not project.owns(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else SourceLine(frame.f_code.co_filename, frame.f_lineno)

"""`once` and `maybe_once`: effects that happen one time, as they would in one process."""

import inspect
import io
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch

from globalmode import _torch
from globalmode._torch import capture
from globalmode.comm import objects, world
from globalmode.script import files, handles, logs, one_rank, project, watching
from globalmode.script.gathering import Remote, whole

F = TypeVar("F", bound=Callable[..., Any])
Effect: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_NAMES_A_PLACE = re.compile(
    r"^(f|fp|fid|buf|uri|name|dst|target|con|database)$|file|fname|path|dir|folder|writer"
)
_PATH_METHODS = (
    "write_text write_bytes touch mkdir rmdir unlink chmod symlink_to hardlink_to rename replace open"
)


def once(function: F) -> F:
    """Wrap `function` so that, when every rank calls it, it runs on the first rank alone.

    It gets whole, plain tensors for the global ones in its arguments. When the call returns, the effect
    is complete and every rank has the result; an error is raised on every rank.

    >>> once(sorted)([3, 1, 2])
    [1, 2, 3]
    """
    return cast(F, _wrap(function, True))


def maybe_once(method: F) -> F:
    """`once`, if `method` turns out to be a library's and is told where to write. Otherwise a usual call."""
    return cast(F, _wrap(method, False))


def _wrap(function: Any, is_sure: bool) -> Any:
    if _is_one_rank():
        return function
    # An effect breaks a compiled graph, as it did before. A method that only has its name must not.
    if not is_sure and torch.compiler.is_dynamo_compiling() and _is_no_writer(function):
        return function
    return partial(_call, function, is_sure)


@_torch.constant_when_compiled
def _is_one_rank() -> bool:
    return one_rank.is_only_rank()


def _is_no_writer(method: Any) -> bool:
    """As much of `_effect_of` as the compiler can follow."""
    function = method.__func__ if isinstance(method, MethodType) else method
    return isinstance(function, FunctionType) and _is_users_when_compiled(function)


@_torch.constant_when_compiled
def _is_users_when_compiled(function: Any) -> bool:
    return _is_users(function)


def _call(function: Any, is_sure: bool, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _call_outside_graph(function, is_sure, *args, **kwargs)
    if one_rank.is_alone():
        return function(*args, **kwargs)
    watching.start()
    return _effect_of(function, is_sure)(function, args, kwargs)


_call_outside_graph = capture.outside_graph(_call)


def _effect_of(function: Any, is_sure: bool) -> Effect:
    if isinstance(function, Remote) or (isinstance(function, partial) and function.func is _call):
        return _everywhere  # It happens once already.
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if _is_users(function):
        return _on_first_rank if is_sure else _everywhere  # Its own effects are converted one by one.
    if isinstance(owner, PurePath) or getattr(function, "__qualname__", "") == f"Path.{name}":
        return _path_method
    if name in _EFFECTS:
        for module, effect in _EFFECTS[name]:
            if getattr(sys.modules.get(module), name, None) == function:
                return effect
    if is_sure:
        return _writer
    # Only a path's `rename` and an array's `dump` are about files.
    is_lookalike = name in _PATH_METHODS.split() or (name == "dump" and not isinstance(owner, np.ndarray))
    return _everywhere if is_lookalike else _guessed_writer


def _is_users(function: Any) -> bool:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return False
    runtime = sys.modules[__package__]
    is_rewritten = any(function.__globals__.get(name) is runtime for name in function.__code__.co_names)
    return is_rewritten or project.owns(function.__code__.co_filename)


# Kinds of effect


def _everywhere(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _on_first_rank(function: Any, args: Any, kwargs: Any, place: Hashable = None) -> Any:
    if one_rank.can_meet():
        return handles.call(_name(function), function, args, kwargs, place)
    path = place if isinstance(place, str) else None
    if path is None or not files.is_left_to_first_rank(path):
        return function(*args, **kwargs)
    watching.unsettle(path)
    with whole((function, args, kwargs)) as (function, args, kwargs), one_rank.busy():
        return function(*args, **kwargs) if world.rank() == 0 else None


def _writer(function: Any, args: Any, kwargs: Any) -> Any:
    """An open file or a buffer is each rank's own, so each writes to it."""
    target = _target(args, kwargs)
    if _is_file(target):
        return function(*args, **kwargs)
    return _on_first_rank(function, args, kwargs, _place(target))


def _guessed_writer(function: Any, args: Any, kwargs: Any) -> Any:
    return (_everywhere if _target(args, kwargs) is None else _writer)(function, args, kwargs)


def _current_figure(function: Any, args: Any, kwargs: Any) -> Any:
    """A figure keeps some of the tensors that it was given, and reads them when it is drawn."""
    return _writer(sys.modules["matplotlib.pyplot"].gcf().savefig, args, kwargs)


def _path_method(function: Any, args: Any, kwargs: Any) -> Any:
    owner = getattr(function, "__self__", None)
    path, *rest = args if owner is None else (owner, *args)
    if function.__name__ == "open":
        return files.open_file(path, *rest, **kwargs)
    if function.__name__ in ("rename", "replace"):
        return _moved(function, args, kwargs, path, rest[0] if rest else kwargs.get("target"))
    return _on_first_rank(function, args, kwargs, files.path_of(path))


def _copy(function: Any, args: Any, kwargs: Any) -> Any:
    """The second path decides: ranks may have made the first in their own temporary files."""
    named = (kwargs[name] for name in ("dst", "extract_dir", "filename") if name in kwargs)
    target = args[1] if len(args) > 1 else next(named, None)
    return _on_first_rank(function, args, kwargs, files.path_of(os.curdir if target is None else target))


def _move(function: Any, args: Any, kwargs: Any) -> Any:
    paths = [*args, *(kwargs[name] for name in ("src", "old", "dst", "new") if name in kwargs), None, None]
    return _moved(function, args, kwargs, paths[0], paths[1])


def _moved(function: Any, args: Any, kwargs: Any, source: Any, target: Any) -> Any:
    source, target = files.path_of(source), files.path_of(target)
    result = _on_first_rank(function, args, kwargs, target)
    sources = objects.all_gather_object(source) if one_rank.can_meet() else []
    is_leftover = source not in (None, target) and watching.is_private(source) and sources.count(source) < 2
    # Ranks that wrote to a temporary name of their own have a copy that nobody moved.
    if is_leftover and os.path.lexists(source):
        with one_rank.busy():
            (shutil.rmtree if os.path.isdir(source) and not os.path.islink(source) else os.remove)(source)
    if len(set(sources)) > 1:
        objects.barrier()
    return result


def _stream(mode_at: int, default_mode: str = "r") -> Effect:
    return partial(files.open_stream, mode_at=mode_at, default_mode=default_mode)


def _logging(function: Any, args: Any, kwargs: Any) -> Any:
    name = args[0] if args and isinstance(function, type) else kwargs.get("filename")
    return logs.configure(function, args, kwargs, files.path_of(name))


def _handle(function: Any, args: Any, kwargs: Any, place: Hashable) -> Any:
    if not one_rank.can_meet():
        return function(*args, **kwargs)
    return handles.call(_name(function), function, args, kwargs, place, stays=True)


def _recorder(function: Any, args: Any, kwargs: Any) -> Any:
    target = _target(args, kwargs)
    if _is_file(target) or target in (":memory:", ""):
        return function(*args, **kwargs)
    return _handle(function, args, kwargs, _place(target))


def _hdf5(function: Any, args: Any, kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode")
    return (_recorder if files.writes(mode) else _everywhere)(function, args, kwargs)


def _command(args: Any, kwargs: Any) -> Hashable:
    """Ranks share a run of the same command, unless each means to read its output from a file of its own."""
    command = args[0] if args else kwargs.get("args", kwargs.get("cmd", kwargs.get("command")))
    words = command if isinstance(command, list | tuple) else [command]
    outputs = (kwargs.get(name) for name in ("stdout", "stderr"))
    is_own = any(_is_file(output) and output.readable() for output in outputs)
    return (*map(str, words), *filter(None, [kwargs.get("cwd")]), *[f"rank {world.rank()}"] * is_own)


def _process(function: Any, args: Any, kwargs: Any) -> Any:
    return _on_first_rank(function, args, kwargs, _command(args, kwargs))


def _running_process(function: Any, args: Any, kwargs: Any) -> Any:
    return _handle(function, args, kwargs, _command(args, kwargs))


def _temporary_folder(function: Any, args: Any, kwargs: Any) -> Any:
    """Machines seldom share their temporary folders, so each machine makes one."""
    parent = args[2] if len(args) > 2 else kwargs.get("dir")
    place = files.path_of(parent) or ("a temporary folder", socket.gethostname())
    if not one_rank.can_meet():
        return function(*args, **kwargs)
    return (_handle if isinstance(function, type) else _on_first_rank)(function, args, kwargs, place)


def _input(function: Any, args: Any, kwargs: Any) -> Any:
    is_shared = getattr(sys.stdin, "is_shared", False)
    return (_everywhere if is_shared else _on_first_rank)(function, args, kwargs)


class _ThreadPool(ThreadPoolExecutor):
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None and one_rank.can_meet():
            objects.barrier()


def _table(*rows: tuple[Effect, str]) -> dict[str, list[tuple[str, Effect]]]:
    """By a function's own name: the modules that may have it, so that none need be imported here."""
    table: dict[str, list[tuple[str, Effect]]] = {}
    for effect, names in rows:
        for module, _, name in (each.rpartition(".") for each in names.split()):
            table.setdefault(name, []).append((module, effect))
    return table


_EFFECTS = _table(
    (lambda function, args, kwargs: files.open_file(*args, **kwargs), "io.open"),
    (_stream(1), "gzip.open bz2.open lzma.open codecs.open wave.open io.FileIO zipfile.ZipFile"),
    (_stream(1), "gzip.GzipFile bz2.BZ2File lzma.LZMAFile tarfile.open tarfile.TarFile"),
    (_stream(2, "r+"), "numpy.memmap"),
    (_stream(1, "r+"), "numpy.lib.format.open_memmap"),
    (_move, "os.rename os.renames os.replace shutil.move"),
    (_copy, "os.link os.symlink shutil.copy shutil.copy2 shutil.copyfile shutil.copytree"),
    (_copy, "shutil.unpack_archive torch.hub.download_url_to_file urllib.request.urlretrieve"),
    (_logging, "logging.basicConfig logging.FileHandler logging.config.dictConfig logging.config.fileConfig"),
    (_logging, "logging.handlers.RotatingFileHandler logging.handlers.TimedRotatingFileHandler"),
    (_logging, "logging.handlers.WatchedFileHandler"),
    (_process, "subprocess.run subprocess.call subprocess.check_call subprocess.check_output os.system"),
    (_process, "subprocess.getoutput subprocess.getstatusoutput"),
    (_running_process, "subprocess.Popen os.popen"),
    (_temporary_folder, "tempfile.mkdtemp tempfile.TemporaryDirectory"),
    (_recorder, "torch.utils.tensorboard.SummaryWriter tensorboardX.SummaryWriter cv2.VideoWriter"),
    (_recorder, "imageio.get_writer imageio.v2.get_writer matplotlib.backends.backend_pdf.PdfPages"),
    (_recorder, "pandas.ExcelWriter shelve.open sqlite3.connect"),
    (lambda function, args, kwargs: files.FileType(*args, **kwargs), "argparse.FileType"),
    (lambda function, args, kwargs: _ThreadPool(*args, **kwargs), "concurrent.futures.ThreadPoolExecutor"),
    (_current_figure, "matplotlib.pyplot.savefig"),
    (_hdf5, "h5py.File"),
    (_input, "builtins.input"),
    (_on_first_rank, "time.strftime getpass.unix_getpass"),
)


# Arguments


def _target(args: Any, kwargs: dict[str, Any]) -> Any:
    """The argument that says where to write: a file, a path, or a handle."""
    values = [*args, *(value for name, value in kwargs.items() if _NAMES_A_PLACE.search(name))]
    found = [value for value in values if isinstance(value, Remote) or _is_file(value)]
    found += [value for value in values if isinstance(value, str | os.PathLike)]
    return found[0] if found else None


def _place(target: Any) -> Hashable:
    return target._place if isinstance(target, handles.Handle) else files.path_of(target)


def _is_file(value: Any) -> bool:
    if isinstance(value, Remote):
        return False
    return isinstance(value, io.IOBase) or (hasattr(value, "write") and hasattr(value, "flush"))


def _name(function: Any) -> str:
    return f"{getattr(function, '__qualname__', type(function).__name__)}()"

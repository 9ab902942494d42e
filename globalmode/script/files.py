"""Files that are open for writing. One rank has the file; the others have a stand-in of the same type."""

import argparse
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from globalmode.comm import world
from globalmode.script import one_rank, watching

if TYPE_CHECKING:
    _Base = io.IOBase
else:
    _Base = object  # A real IOBase would come before the file's own class, and hide its methods.


class _Layers(NamedTuple):
    """How `open` built a file."""

    raw_mode: str
    size: int
    is_buffered: bool
    text: dict[str, Any] | None


def path_of(value: object) -> str | None:
    return os.path.abspath(os.fsdecode(value)) if isinstance(value, str | bytes | os.PathLike) else None


def writes(mode: object) -> bool:
    return isinstance(mode, str) and not set(mode.partition(":")[0].partition("|")[0]).isdisjoint("wax+")


def open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    """The built-in `open`."""

    def open_directly(name: Any = file) -> Any:
        return open(name, mode, buffering, encoding, errors, newline, closefd, opener)

    path = path_of(file)
    if path is None or not writes(mode) or path == os.devnull or one_rank.is_alone():
        return open_directly()
    if not one_rank.can_meet():
        return _open_aside(path, mode, open_directly)
    opened: list[io.FileIO] = []

    def action() -> _Layers:
        raw, layers = _peeled(open_directly(), newline)
        opened.append(raw)
        return layers

    layers = one_rank.run("open", action, path)
    with _stand_in(path, mode, is_needed=not opened) as scratch:
        if scratch:
            opened.append(_scratch_file(scratch, layers))
            opened[0].name = os.fspath(file)
    result = _layered(opened[0], layers, mode, path)
    watching.unsettle(path, result)
    return result


class FileType(argparse.FileType):
    """`argparse.FileType`, opening with `open_file`."""

    def __call__(self, string: str) -> Any:
        if string == "-":
            return super().__call__(string)
        try:
            return open_file(string, self._mode, self._bufsize, self._encoding, self._errors)
        except OSError as error:
            raise argparse.ArgumentTypeError(f"can't open {string!r}: {error}") from error


def open_stream(function: Callable[..., Any], args: Any, kwargs: Any, mode_at: int, default_mode: str) -> Any:
    """Any other opener that takes a path first: `gzip.open`, `ZipFile`, `np.memmap`."""
    keyword = next((name for name in ("filename", "file", "name", "f") if name in kwargs), None)
    name = args[0] if args else kwargs.get(keyword)
    mode = args[mode_at] if len(args) > mode_at else kwargs.get("mode", default_mode)

    def open_directly(name: Any = name) -> Any:
        return function(name, *args[1:], **kwargs) if args else function(**kwargs | {keyword: name})

    path = path_of(name)
    if path is None or not writes(mode) or one_rank.is_alone():
        return function(*args, **kwargs)
    if not one_rank.can_meet():
        return _open_aside(path, mode, open_directly)
    opened: list[Any] = []
    one_rank.run(function.__name__, lambda: opened.append(open_directly()), path)
    with _stand_in(path, mode.replace("a", "r+"), is_needed=not opened) as scratch:
        if scratch:
            opened.append(open_directly(scratch))
            for attribute in "name", "filename":
                with suppress(AttributeError):
                    if str(getattr(opened[0], attribute)) == scratch:
                        setattr(opened[0], attribute, os.fspath(name))
    watching.unsettle(path, opened[0])
    return opened[0]


def is_left_to_first_rank(path: str | None) -> bool:
    """Whether code that cannot meet the other ranks should leave an effect on `path` to the first.

    A worker's writes are mostly caches that it reads back at once, so each worker does its own.
    """
    return not world.in_worker() and not (path is not None and watching.is_private(path))


def _open_aside(path: str, mode: str, open_directly: Callable[..., Any]) -> Any:
    """From a second thread or a worker."""
    if "+" in mode or not (is_left_to_first_rank(path) or ("a" in mode and not watching.is_private(path))):
        return open_directly()
    watching.unsettle(path)
    with one_rank.busy():
        if world.rank() == 0:
            return open_directly()
        with tempfile.TemporaryDirectory(prefix="globalmode-") as folder:
            return open_directly(os.path.join(folder, os.path.basename(path)))


@contextmanager
def _stand_in(path: str, mode: str, *, is_needed: bool) -> Iterator[str | None]:
    """A path to open in the place of `path`. It is removed at once, and lives on while it is open."""
    keeps_contents = "+" in mode and ("r" in mode or "a" in mode)
    with one_rank.busy():
        if not is_needed:
            yield None
        else:
            with tempfile.TemporaryDirectory(prefix="globalmode-") as folder:
                scratch = os.path.join(folder, os.path.basename(path))
                if keeps_contents and os.path.isfile(path):
                    shutil.copyfile(path, scratch)
                yield scratch
    if keeps_contents:
        watching.settle(path)  # Nobody writes until all have their copy.


def _peeled(file: Any, newline: str | None) -> tuple[io.FileIO, _Layers]:
    text = None
    if isinstance(file, io.TextIOWrapper):
        text = {name: getattr(file, name) for name in ("encoding", "errors", "line_buffering")}
        text["newline"] = newline
        file = file.detach()
    is_buffered = isinstance(file, io.BufferedIOBase)
    raw = file.detach() if is_buffered else file
    return raw, _Layers(raw.mode, raw.tell() if raw.seekable() else 0, is_buffered, text)


def _scratch_file(scratch: str, layers: _Layers) -> io.FileIO:
    if "+" in layers.raw_mode:
        # FileIO calls "w+" "rb+" too, and then there is nothing yet.
        os.close(os.open(scratch, os.O_WRONLY | os.O_CREAT, 0o600))
        return io.FileIO(scratch, layers.raw_mode.replace("x", "r"))
    raw = _Forgetful(scratch, layers.raw_mode)
    raw.skip(layers.size)
    return raw


def _layered(raw: io.FileIO, layers: _Layers, mode: str, path: str) -> Any:
    if not layers.is_buffered:
        return raw
    file: Any
    if layers.text is None:
        file = _Random(raw) if raw.readable() else _Writer(raw)
    else:
        file = _Text(io.BufferedRandom(raw) if raw.readable() else io.BufferedWriter(raw), **layers.text)
        file.mode = mode
    file._path, file._handled = path, sys.exception()
    return file


class _Forgetful(io.FileIO):
    """Has the size and position of a file that is written, and takes no room on the disk."""

    def write(self, data: Any, /) -> int:
        return self.skip(memoryview(data).nbytes)

    def skip(self, count: int) -> int:
        end = self.seek(count, os.SEEK_CUR)
        if end > os.fstat(self.fileno()).st_size:
            self.truncate(end)
        return count


class _Shared(_Base):
    """Closing is a meeting, so afterwards all ranks see the contents, or all get the error.

    Flushing is not one, because progress bars flush by the clock.
    """

    _path: str
    _handled: BaseException | None
    _is_entered = _is_dropped = False
    _error: OSError | None = None

    def __enter__(self) -> Any:
        self._is_entered = True
        return super().__enter__()

    def write(self, data: Any, /) -> Any:
        try:
            return super().write(data)
        except OSError as error:
            self._postpone(error)
            return len(data)

    def flush(self) -> None:
        try:
            super().flush()
        except OSError as error:
            self._postpone(error)

    def close(self) -> None:
        if self.closed:
            return
        self._is_entered = False
        # With a new error on its way up, perhaps on this rank alone, a meeting would bury it under another.
        is_failing = sys.exception() not in (None, self._handled)
        if self._is_dropped or is_failing or not one_rank.can_meet():
            self._close()
            return
        try:
            one_rank.run("closing a file", self._close, self._path)
        finally:
            super().close()
        watching.forget(self._path, self)

    def __del__(self) -> None:
        self._is_dropped = True  # Ranks need not collect their garbage at the same point.
        super().__del__()

    def _close(self) -> None:
        super().close()
        if self._error is not None:
            raise self._error

    def _postpone(self, error: OSError) -> None:
        """A full disk is seen by one rank only; the end of the `with` block raises it on all."""
        if not self._is_entered:
            raise error
        self._error = self._error or error


class _Text(_Shared, io.TextIOWrapper):
    pass


class _Writer(_Shared, io.BufferedWriter):
    pass


class _Random(_Shared, io.BufferedRandom):
    pass

"""Backups of the files outside a sandbox, each taken just before a run first changes it, and their undo.

`syscalls`, or failing that `audit_hooks`, announces the changes. The journal is a folder, so that several
processes can add to it, and so that it outlives a launcher that is killed.
"""

import errno
import fcntl
import filecmp
import hashlib
import os
import pickle
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

Change: TypeAlias = Literal["create", "write", "metadata", "remove"]

_CACHES = ("~/.cache", "~/Library/Caches", "~/.triton", "~/.cupy", "~/.nv")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "MPLCONFIGDIR")
_NO_RESULTS = ("~/.config", "/dev/shm")


@dataclass(frozen=True)
class Entry:
    """A path as it was before the run. `status` is None if nothing was there."""

    path: Path
    status: os.stat_result | None = None
    link: str = ""
    attributes: dict[str, bytes] = field(default_factory=dict)
    key: str = ""
    """Names the backup. The hard links of a file share one."""

    def was(self, is_kind: Callable[[int], bool]) -> bool:
        return self.status is not None and is_kind(self.status.st_mode)


@dataclass
class Undone:
    written: dict[Path, Path] = field(default_factory=dict)
    """The files that the run wrote, each with a copy of what it left there."""
    removed: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class Journal:
    def __init__(self, work: Path, folders: Sequence[Path]) -> None:
        self.folder = work / "journal"
        self._exempt = _prefixes([str(work), "/proc", "/sys"])
        caches = _prefixes([*_CACHES, *map(os.environ.get, _CACHE_VARIABLES)])
        # A cache that holds the user's project is not only a cache.
        self._caches = tuple(each for each in caches if not any(_is_in(f, (each,)) for f in folders))
        others = (each for each in _prefixes(_NO_RESULTS) if not any(_is_in(f, (each,)) for f in folders))
        self._no_results = (*self._caches, *others)

    def note(self, path: str, change: Change, *, follow: bool = False) -> None:
        """Back up `path`, or with `follow` what it links to. Raises PermissionError if it cannot."""
        with self._refusing(path):
            path = os.path.realpath(path) if follow else _with_real_parent(path)
            if change == "remove" and _is_folder(path) and not _is_empty(path):
                return  # The call will fail. `removedirs` and `mv` count on that.
            self._keep(path, change)

    def note_tree(self, path: str) -> None:
        """Back up `path` and all that it holds, which are to be removed."""
        with self._refusing(path):
            if not _is_in(path := _with_real_parent(path), self._exempt):
                for each in _tree(path):
                    self._keep(each, "remove")

    def note_move(self, source: str, target: str) -> None:
        source, target = _with_real_parent(source), _with_real_parent(target)
        self.note_tree(source)
        self.note(target, "remove")
        with self._refusing(source):
            for each in () if _is_in(target, self._exempt) else _tree(source):
                self._keep(target + each.removeprefix(source), "create")

    def refuse(self, what: str, reason: str) -> PermissionError:
        with suppress(OSError), open(self.folder / "refused", "x", errors="backslashreplace") as file:
            file.write(f"{what} ({reason})")
        return PermissionError(errno.EACCES, f"globalmode check could not undo this ({reason})", what)

    def refusal(self) -> str | None:
        """The first change that was refused."""
        return (self.folder / "refused").read_text() if (self.folder / "refused").exists() else None

    @contextmanager
    def _refusing(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.refuse(path, error.strerror or str(error)) from None

    def _keep(self, path: str, change: Change) -> None:
        if _is_in(path, self._exempt) or "__pycache__" in path.split(os.sep):
            return
        now = _status(path)
        if now and stat.S_IFMT(now.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return  # a device, a pipe or a socket
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entry = self._entry(path)
            if now is None or entry.status is None or not os.path.samestat(now, entry.status):
                return
            will_fail = change == "write" and not os.access(path, os.W_OK)
            if entry.was(stat.S_ISREG) and change in ("write", "remove") and not will_fail:
                self._copy(entry, now.st_size)
            if change == "remove":
                self._pin(entry, now)

    def _entry(self, path: str) -> Entry:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()
        file = self.folder / f"{name}.entry"
        if file.exists():
            return _load(file)
        entry = Entry(Path(path))
        if status := _status(path):
            is_shared = stat.S_ISREG(status.st_mode) and status.st_nlink > 1
            key = f"{status.st_dev}-{status.st_ino}" if is_shared else name
            link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
            entry = Entry(Path(path), status, link, _attributes(path), key)
            if is_shared:  # the run may have changed it under another name already
                if not (first := self.folder / f"{key}.first").exists():
                    first.write_bytes(pickle.dumps(entry))
                earlier = _load(first)
                entry = Entry(Path(path), earlier.status, link, earlier.attributes, key)
        (self.folder / "draft").write_bytes(pickle.dumps(entry))
        (self.folder / "draft").rename(file)
        return entry

    def _copy(self, entry: Entry, size: int) -> None:
        if self._backup(entry).exists():
            return
        if size > shutil.disk_usage(self.folder).free:
            raise OSError(
                errno.ENOSPC, f"no room for a backup of {size:,} bytes; set TMPDIR to a larger disk"
            )
        shutil.copyfile(entry.path, self.folder / "draft")
        (self.folder / "draft").rename(self._backup(entry))

    def _pin(self, entry: Entry, now: os.stat_result) -> None:
        """Keep the inode alive with a hard link. A copy has neither its other names nor its owner."""
        is_file = entry.was(stat.S_ISREG)
        if is_file:
            with suppress(OSError):
                os.link(entry.path, self._pinned(entry))
        if self._pinned(entry).exists() or not os.access(entry.path.parent, os.W_OK):
            return
        if is_file and now.st_nlink > 1:
            raise OSError(errno.EXDEV, "it has hard links; set TMPDIR to a folder on the same disk")
        if os.geteuid() not in (0, now.st_uid):
            raise OSError(errno.EPERM, "it belongs to another user")

    def _backup(self, entry: Entry) -> Path:
        return self.folder / f"{entry.key}.backup"

    def _pinned(self, entry: Entry) -> Path:
        return self.folder / f"{entry.key}.inode"

    def undo(self, spare: Path | None = None) -> Undone:
        """Put every noted path back, and copy what the run wrote into `spare`. New files in caches stay."""
        entries = sorted(map(_load, self.folder.glob("*.entry")), key=lambda entry: entry.path)
        entries = [entry for entry in entries if entry.status or not _is_in(entry.path, self._caches)]
        undone = Undone()
        steps: list[tuple[Callable[[Entry], None], list[Entry]]] = [
            (_unlock, entries),
            (lambda entry: self._collect(entry, spare, undone), entries),
            (self._clear, entries[::-1]),
            (self._restore, entries),
            (_restore_metadata, entries[::-1]),
        ]
        for step, order in steps:
            for entry in order:
                try:
                    # Where a link has taken a folder's place, the path leads to a file that is not ours.
                    if _with_real_parent(str(entry.path)) == str(entry.path):
                        step(entry)
                except OSError as error:
                    backup = f"; its backup is {self._backup(entry)}" * self._backup(entry).exists()
                    undone.failures.append(f"{entry.path}: {error.strerror}{backup}")
        return undone

    def _collect(self, entry: Entry, spare: Path | None, undone: Undone) -> None:
        if spare is None or _is_in(entry.path, self._no_results) or ".git" in entry.path.parts:
            return
        now = _status(entry.path)
        if now is None and entry.was(stat.S_ISREG):
            undone.removed.append(entry.path)
        elif now and stat.S_ISREG(now.st_mode) and self._is_written(entry, now):
            undone.written[entry.path] = shutil.copyfile(entry.path, spare / str(len(undone.written)))

    def _is_written(self, entry: Entry, now: os.stat_result) -> bool:
        if entry.status is None or not entry.was(stat.S_ISREG) or not os.path.samestat(now, entry.status):
            return True
        is_touched = now.st_mtime_ns != entry.status.st_mtime_ns
        return self._backup(entry).exists() and (is_touched or self._differs(entry))

    def _differs(self, entry: Entry) -> bool:
        filecmp.clear_cache()
        return not filecmp.cmp(entry.path, self._backup(entry), shallow=False)

    def _clear(self, entry: Entry) -> None:
        """Remove what was not there before."""
        now = _status(entry.path)
        if now is None or (entry.was(stat.S_ISREG) and not self._backup(entry).exists()):
            return  # Without a backup, the run neither wrote nor removed the file; another program may have.
        if stat.S_ISDIR(now.st_mode):
            if not entry.was(stat.S_ISDIR):
                with suppress(OSError):  # it holds files that nobody announced, and that may be another's
                    entry.path.rmdir()
        elif stat.S_ISLNK(now.st_mode):
            if os.readlink(entry.path) != entry.link:
                entry.path.unlink()
        elif not (entry.status and entry.was(stat.S_ISREG) and os.path.samestat(now, entry.status)):
            entry.path.unlink()

    def _restore(self, entry: Entry) -> None:
        path = entry.path
        if entry.status and not os.path.lexists(path):
            if entry.was(stat.S_ISDIR):
                path.mkdir(0o700)
            elif entry.link:
                path.symlink_to(entry.link)
            elif self._pinned(entry).exists():
                os.link(self._pinned(entry), path)
            elif self._backup(entry).exists():
                path.touch(0o600)
        if self._backup(entry).exists():
            _unlock(entry)
            if self._differs(entry):
                shutil.copyfile(self._backup(entry), path)  # in place, which keeps the owner and hard links


def _unlock(entry: Entry) -> None:
    """The run may have taken away permissions that undoing needs."""
    now = _status(entry.path)
    if now and not stat.S_ISLNK(now.st_mode) and now.st_uid == os.geteuid():
        needed = 0o700 if stat.S_ISDIR(now.st_mode) else 0o600
        if now.st_mode & needed != needed:
            with suppress(OSError):  # on a read-only disk, nothing has changed either
                entry.path.chmod(now.st_mode | needed)


def _restore_metadata(entry: Entry) -> None:
    path, before, now = entry.path, entry.status, _status(entry.path)
    if before is None or now is None:
        return
    if (now.st_uid, now.st_gid) != (before.st_uid, before.st_gid):
        os.lchown(path, before.st_uid, before.st_gid)
    if (attributes := _attributes(path)) != entry.attributes:
        for name in attributes.keys() - entry.attributes.keys():
            os.removexattr(path, name, follow_symlinks=False)
        for name, value in entry.attributes.items() - attributes.items():
            os.setxattr(path, name, value, follow_symlinks=False)
    if not entry.link and path.stat().st_mode != before.st_mode:
        path.chmod(before.st_mode)
    if now.st_mtime_ns != before.st_mtime_ns:
        with suppress(PermissionError):  # only its owner can set a file's times
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns), follow_symlinks=False)


def _attributes(path: str | Path) -> dict[str, bytes]:
    """Extended attributes, which include access control lists. Security labels are the system's."""
    with suppress(OSError, AttributeError):
        names = (n for n in os.listxattr(path, follow_symlinks=False) if not n.startswith("security."))
        return {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
    return {}


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _tree(path: str) -> Iterator[str]:
    yield path
    if _is_folder(path):
        for name in os.listdir(path):
            yield from _tree(os.path.join(path, name))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_empty(folder: str) -> bool:
    return not (os.access(folder, os.R_OK) and os.listdir(folder))


def _with_real_parent(path: str) -> str:
    folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _prefixes(paths: Sequence[str | None]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(os.path.expanduser(path)), "") for path in paths if path)


def _is_in(path: str | Path, prefixes: tuple[str, ...]) -> bool:
    return f"{path}{os.sep}".startswith(prefixes)


def _load(file: Path) -> Entry:
    entry: Entry = pickle.loads(file.read_bytes())
    return entry

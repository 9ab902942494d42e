"""A copy of the user's folders to run a script in, and finding what the run left there."""

import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from globalmode.check.journal import Journal
from globalmode.launch.job import LaunchError

LARGEST_COPY = 64 << 20
MOST_COPIED_BYTES = 1 << 30
MOST_COPIED_FILES = 5000
_NEVER_COPIED = {".git", ".hg", "node_modules", ".mypy_cache", ".ruff_cache", ".pytest_cache"}

FileState = tuple[int, int, int]


@dataclass
class Outputs:
    """What a run made, under the names that the user knows."""

    stdout: Path
    files: dict[str, Path] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)


def unlock(folder: Path) -> None:
    """A script may leave folders that their owner cannot read or empty."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)


class Sandbox:
    """Replicates the file system under `work/root`: `folders` are copied and their surroundings are links.

    So `../data` can still be read. What is too big to copy is linked too. Writes through a link, or to
    an absolute path, are the journal's business. Every run gets the same paths, in case it prints them.
    """

    def __init__(self, work: Path, folders: Sequence[Path]) -> None:
        self.work, self.root, self.journal = work, work / "root", Journal(work, folders)
        self._folders = folders
        self._bytes, self._files = MOST_COPIED_BYTES, MOST_COPIED_FILES
        self.journal.folder.mkdir()
        (work / "tmp").mkdir()
        pending = [Path(os.sep)]
        for folder in pending:  # breadth first, so that the budget goes to the files nearest the script
            pending += self._replicate(folder)
        self._before = self._states()

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to(os.sep)

    def collect(self, outputs: Outputs, folder: Path) -> None:
        """Move what the run wrote into `folder`, put the user's files back, and clear the sandbox away."""
        (spare := self.work / "outside").mkdir()
        refusal, undone = self.journal.refusal(), self.journal.undo(spare)
        if undone.failures:
            raise LaunchError("\n  ".join(["not all of your files could be put back:", *undone.failures]))
        shutil.rmtree(self.journal.folder)
        if refusal:
            raise LaunchError(
                f"the script tried to change {refusal}. check could not have undone that, so it refused, and "
                "your files are as they were. Point the script at a scratch copy."
            )
        written, removed = undone.written, undone.removed
        unlock(self.root)
        after = self._states()
        for path, state in after.items():
            if self._before.get(path) != state and path.is_file() and not path.is_symlink():
                written[self._outside(path)] = path
        removed += [self._outside(path) for path in self._before.keys() - after.keys()]
        for original, path in written.items():
            name = self._name(original)
            kept = outputs.files[name] = folder / (
                "outside" + name if os.path.isabs(name) else f"files/{name}"
            )
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, kept)
            kept.chmod(kept.stat().st_mode | stat.S_IRUSR)
        outputs.removed = {self._name(path) for path in removed}
        for each in (self.root, spare, self.work / "tmp"):
            unlock(each)
            shutil.rmtree(each)

    def _outside(self, path: Path) -> Path:
        return os.sep / path.relative_to(self.root)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._folders[0]) if path.is_relative_to(self._folders[0]) else path)

    def _replicate(self, folder: Path) -> list[Path]:
        """Replicate a folder's entries, and return those that are folders to replicate in their turn."""
        self.inside(folder).mkdir()
        needed = {
            folder / each.relative_to(folder).parts[0]
            for each in self._folders
            if each != folder and each.is_relative_to(folder)
        }
        is_copied = any(folder.is_relative_to(each) for each in self._folders)
        further = sorted(needed)
        with suppress(PermissionError):
            for path in sorted(set(folder.iterdir()) - needed - {self.work}):
                if path.name == "__pycache__":
                    continue
                with suppress(FileNotFoundError):  # other programs' files come and go
                    if is_copied and self._is_worth_entering(path):
                        further.append(path)
                    elif not (is_copied and self._copy(path)):
                        self.inside(path).symlink_to(path)
        return further

    def _is_worth_entering(self, path: Path) -> bool:
        if path.is_symlink() or not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
            return False
        if path.name in _NEVER_COPIED or (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
            return False
        if os.path.ismount(path) or len(os.listdir(path)) >= self._files:
            return False
        self._files -= len(os.listdir(path)) + 1
        return True

    def _copy(self, path: Path) -> bool:
        status = path.lstat()
        too_big = status.st_size > min(LARGEST_COPY, self._bytes)
        if too_big or not stat.S_ISREG(status.st_mode) or not os.access(path, os.R_OK):
            return False
        self._bytes -= status.st_size
        shutil.copy2(path, self.inside(path))
        return True

    def _states(self) -> dict[Path, FileState]:
        states = {}
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            for path in (Path(folder, name) for name in names):
                status = path.lstat()
                states[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return states

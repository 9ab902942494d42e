"""Finding the files of a tree, as git would list them, and replacing a file in one step."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

IGNORE_FILES = (".git/info/exclude", ".gitignore", ".globalmodeignore")
_NEVER_ENTERED = {"__pycache__", "site-packages", "dist-packages", "node_modules"}

_Ignores = list[tuple[Path, GitIgnoreSpec]]


def walk(root: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """The files and links below `root`, without ignored files, hidden folders and environments."""
    real = root.resolve()
    above = list(real.parents)
    top = next((folder for folder in [real, *above] if (folder / ".git").exists()), real)
    outer = [folder for folder in reversed(above) if folder.is_relative_to(top)]
    ignores = [entry for folder in outer for entry in _ignores_in(folder)]
    if any(_is_ignored(folder, True, ignores) for folder in [*outer, real] if folder != top):
        ignores = []  # The user asked for an ignored folder by name.
    for path in _walk(real, ignores, on_error):
        yield root / path.relative_to(real)


def _walk(folder: Path, ignores: _Ignores, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    try:
        ignores = ignores + _ignores_in(folder)
        paths = sorted(folder.iterdir())
    except OSError as error:
        on_error(error)
        return
    for path in paths:
        is_folder = os.path.isdir(path) and not path.is_symlink()
        if _is_ignored(path, is_folder, ignores) or path.name == ".git":
            continue
        if is_folder and not _is_foreign(path):
            yield from _walk(path, ignores, on_error)
        elif os.path.isfile(path) or os.path.islink(path):
            yield path


def _is_foreign(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NEVER_ENTERED:
        return True
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _ignores_in(folder: Path) -> _Ignores:
    files = (folder / name for name in IGNORE_FILES)
    texts = (file.read_text("utf-8-sig", errors="surrogateescape") for file in files if os.path.isfile(file))
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))) for text in texts]


def _is_pattern(line: str) -> bool:
    """git passes over a line that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, ignores: _Ignores) -> bool:
    for folder, spec in reversed(ignores):
        if path != folder and path.is_relative_to(folder):
            verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False


def replace(path: Path, data: bytes, *, like: Path) -> None:
    """Give `path` new contents, and the permissions of `like`. A reader sees the old file or the new."""
    handle, scratch = tempfile.mkstemp(dir=path.parent, prefix=".globalmode-")
    try:
        with open(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        status = like.stat()
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            os.chown(scratch, status.st_uid, status.st_gid)
        shutil.copymode(like, scratch)
        os.replace(scratch, path)
    except BaseException:
        Path(scratch).unlink(missing_ok=True)
        raise

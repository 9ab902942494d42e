"""Telling the user's own files from installed ones."""

import os
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path

from globalmode.comm.source_lines import is_machinery
from globalmode.paths import PACKAGE

_TOP_MARKS = (".git", "pyproject.toml", "setup.py")
_INSTALLED_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_OURS = Path(PACKAGE).resolve()

_roots: list[Path] = []
_given_path: set[str] = set()


def set_main(file: str | None) -> None:
    """Take the project to be where the main file is, and whatever it adds to `sys.path` from now on."""
    here = Path.cwd()
    folder = Path(file).resolve().parent if file and not is_installed(file) else here
    top = next((each for each in (folder, *folder.parents) if _is_top(each)), folder)
    on_path = {Path(entry).resolve() for entry in sys.path}
    _roots[:] = [top, *(each for each in (here, here / "src") if each in on_path)]
    _given_path.update(sys.path)
    _is_under_root.cache_clear()


def owns(file: str) -> bool:
    """Whether a source file is the user's own."""
    if file.startswith("<"):
        return file in ("<string>", "<stdin>")
    if not _roots:
        set_main(getattr(sys.modules["__main__"], "__file__", None))
    if is_installed(file):
        return False
    # torch.hub and transformers put the code that they download on the path, too.
    entries = (entry for entry in sys.path if entry not in _given_path and "/.cache/" not in str(entry))
    added = (os.path.join(os.path.abspath(entry), "") for entry in entries)
    return _is_under_root(file) or os.path.abspath(file).startswith(tuple(added))


@lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Asked for every module that is imported, so the common cases do without pathlib, which is slow."""
    if is_machinery(file) or not _INSTALLED_FOLDERS.isdisjoint(os.path.realpath(file).split(os.sep)):
        return True
    path = Path(file).resolve()
    if (
        path.is_relative_to(_STANDARD_LIBRARY)
        or path.is_relative_to(_OURS)
        or "globalmode_rewriter" in path.parts
    ):
        return True
    return any(path in _installed_in(folder) for folder in path.parents if str(folder) in sys.path)


@lru_cache(maxsize=64)
def _installed_in(folder: Path) -> frozenset[Path]:
    """The files that `pip install --target` put in a folder of any name."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(folder / line.partition(",")[0] for text in records for line in text.splitlines())


@lru_cache(maxsize=4096)
def _is_under_root(file: str) -> bool:
    # A linked file counts where the link is, too.
    paths = Path(os.path.abspath(file)), Path(file).resolve()
    return any(path.is_relative_to(root) for path in paths for root in _roots)


def _is_top(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _TOP_MARKS)

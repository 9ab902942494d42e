"""Compiled kernels on disk, so that a machine compiles each one once."""

import hashlib
import json
import os
import warnings
import zipfile
from pathlib import Path

import torch
from filelock import FileLock

from globalmode_kernels.runtime import nvrtc
from globalmode_kernels.runtime.program import Entry, Source

Image = tuple[bytes, dict[Entry, str]]
"""What the driver loads, and the symbol of each entry in it."""
_LOCK_SECONDS = 60


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "globalmode" / "kernels"


def load_or_compile(source: Source, dtype: torch.dtype, arch: int) -> Image:
    """Of ranks that start together, one compiles while the others wait for its file."""
    entries = source.entries(dtype)
    parts = [nvrtc.identity(arch), *map(str, entries), source.path.read_text(encoding="utf-8")]
    parts += [header.read_text(encoding="utf-8") for header in sorted(source.path.parent.glob("*.cuh"))]
    path = folder() / f"{source.name}-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}.zip"
    if image := _read(path, entries):
        return image
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            if image := _read(path, entries):
                return image
            image = _compile(source, dtype, arch)
            _write(path, image)
    except OSError as error:  # also the lock's timeout
        message = f"compiled kernels cannot be kept in {folder()}: {error}. Set XDG_CACHE_HOME to move them."
        warnings.warn(message, stacklevel=2)
    return image or _compile(source, dtype, arch)


def _compile(source: Source, dtype: torch.dtype, arch: int) -> Image:
    compiled = nvrtc.compile_source(source, dtype, arch)
    return compiled.image, compiled.symbols


def _read(path: Path, entries: list[Entry]) -> Image | None:
    """None if the file is missing, or damaged: a zip file has checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read("image"), {entry: archive.read(str(entry)).decode() for entry in entries}
    except (OSError, zipfile.BadZipFile, KeyError, EOFError):
        return None


def _write(path: Path, image: Image) -> None:
    unfinished = path.with_suffix(".part")
    with zipfile.ZipFile(unfinished, "w") as archive:
        archive.writestr("image", image[0])
        for entry, symbol in image[1].items():
            archive.writestr(str(entry), symbol)
    unfinished.replace(path)

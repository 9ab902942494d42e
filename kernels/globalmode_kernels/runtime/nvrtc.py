"""Compiling a `.cu` file with NVRTC. This needs CuPy, but neither a GPU nor its driver."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from globalmode_kernels.runtime.program import SOURCES, Entry, Source

_FLAGS = ("--std=c++17",)
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Compiled:
    """`image` is what the driver loads: a cubin, or PTX for a GPU that is newer than the compiler."""

    image: bytes
    symbols: dict[Entry, str]
    ptx: str
    log: str


@functools.cache
def headers() -> Path:
    """The folder that has the toolkit's `cuda_fp16.h`."""
    found = import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    if found is None:
        raise RuntimeError("the CUDA headers are missing: pip install 'globalmode[cuda13]', or [cuda12]")
    return Path(found)


def _library() -> Any:
    """The first call of NVRTC loads it. If two threads do so at once, it may not find its builtins."""
    with _LOADING:
        nvrtc = import_module("cupy.cuda").nvrtc
        nvrtc.getVersion()
    return nvrtc


def identity(arch: int) -> str:
    """All that decides an image, but for the project's own sources."""
    return f"NVRTC {_library().getVersion()} {_FLAGS} {headers()} sm_{arch}"


def compile_source(source: Source, dtype: torch.dtype, arch: int, options: Sequence[str] = ()) -> Compiled:
    """All entries of `source` for `dtype`, for the compute capability `arch`, such as 90.

    CuPy's own `RawKernel` would add `-ftz=true`, and flush small values that PyTorch keeps.
    """
    nvrtc = _library()
    known = nvrtc.getSupportedArchs()
    if arch < min(known):
        raise RuntimeError(f"this NVRTC compiles for sm_{min(known)} and later, but the GPU is sm_{arch}")
    target = f"sm_{arch}" if arch in known else f"compute_{max(a for a in known if a < arch)}"
    entries = source.entries(dtype)
    program = nvrtc.createProgram(source.path.read_text(encoding="utf-8"), source.path.name, (), ())
    try:
        for entry in entries:
            nvrtc.addNameExpression(program, str(entry))
        try:
            flags = (*_FLAGS, f"-arch={target}", f"-I{SOURCES}", f"-I{headers()}", *options)
            nvrtc.compileProgram(program, flags)
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise RuntimeError(f"{source.path.name} did not compile for {target}:\n{log}") from error
        ptx = nvrtc.getPTX(program)
        # CuPy strips the last byte of either image, which is a zero.
        image = (nvrtc.getCUBIN(program) if arch in known else ptx) + b"\0"
        symbols = {entry: nvrtc.getLoweredName(program, str(entry)) for entry in entries}
        return Compiled(image, symbols, ptx.decode(), nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)

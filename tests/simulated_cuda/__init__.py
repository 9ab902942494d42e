"""A machine with several GPUs and NCCL, for a CPU build of torch. Its tensors are really of type "cuda".

torch's own `torch.cuda` runs on top of it, with its lazy start and its queued seeds. `runtime` has the
devices and their memory, `streams` the order of work, and `nccl` the process group. Arithmetic is the CPU's.
There is no backward pass, and a captured graph cannot be replayed; `tests/simulated_device.py` has autograd.

Installing it cannot be undone. Use `on_gpus` in `tests/devices` for a test's body, or `environment` for a
command.
"""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@functools.cache
def guard_library():
    if torch.backends.cuda.is_built():
        pytest.skip("the simulated GPUs need a CPU build of torch")
    folder, home = Path(tempfile.mkdtemp(prefix="globalmode-cuda-")), Path(torch.__file__).parent
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
    subprocess.run(["g++", HERE / "guard.cc", *flags, "-o", folder / "guard.so"], check=True)
    return str(folder / "guard.so")


def install(library, gpus):
    from tests.simulated_cuda import nccl, runtime

    if not runtime.is_installed():
        runtime.install(library, gpus)
        nccl.install()


def environment(gpus, memory_limit=80 << 30):
    """Variables that give every Python process of a command this many GPUs."""
    path = [str(HERE / "site"), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "SIMULATED_CUDA": f"{gpus} {memory_limit} {guard_library()}",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "HF_HUB_OFFLINE": "1",  # transformers fetches kernels for a model that is on a GPU.
    }

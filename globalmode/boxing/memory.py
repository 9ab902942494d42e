"""Large host buffers that are cheap to fill."""

import ctypes
import mmap
import sys

import torch

_LARGE = 16 << 20  # Bytes. Smaller blocks mostly come from memory that the allocator has touched before.

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def with_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """A dense tensor that was just allocated and is about to be filled, on huge pages if it is large.

    Faulting in small pages costs several times the copy that fills them. NumPy does the same for its arrays.
    """
    if sys.platform == "linux" and fresh.nbytes >= _LARGE and fresh.is_cpu and type(fresh) is torch.Tensor:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        _madvise(fresh.data_ptr() + skipped, fresh.nbytes - skipped, mmap.MADV_HUGEPAGE)  # Only a hint.
    return fresh

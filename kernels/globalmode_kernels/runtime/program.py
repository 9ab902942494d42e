"""A `.cu` file for one dtype, and the arithmetic that its launchers share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from globalmode._torch.storages import address

SOURCES = Path(__file__).parent.parent / "cuda"
BLOCK = 256
"""Threads per block, as in common.cuh."""
WARP = 32
PACK_BYTES = 16
MOST_BLOCKS = 2**31 - 1
C_TYPES = {
    torch.float32: "float",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float64: "double",
}

Argument = torch.Tensor | int | float | np.generic | None


@dataclass(frozen=True, eq=False)
class Source:
    """A `.cu` file and its `__global__` templates: `packed` ones take <T, N>, `plain` ones only <T>."""

    name: str
    packed: tuple[str, ...]
    plain: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)

    @property
    def path(self) -> Path:
        return SOURCES / f"{self.name}.cu"

    def entries(self, dtype: torch.dtype) -> list["Entry"]:
        """Every instantiation that a launcher may ask for."""
        widths = (1, PACK_BYTES // dtype.itemsize)
        packed = [Entry(self, function, dtype, width) for function in self.packed for width in widths]
        return packed + [Entry(self, function, dtype, None) for function in self.plain]


class Entry(NamedTuple):
    """One instantiation of a kernel template."""

    source: Source
    function: str
    dtype: torch.dtype
    width: int | None

    def __str__(self) -> str:
        return f"{self.function}<{C_TYPES[self.dtype]}{'' if self.width is None else f', {self.width}'}>"


class Driver(Protocol):
    """Runs kernels on one device."""

    multiprocessors: int

    def is_capturing(self) -> bool: ...

    def launch(self, entry: Entry, blocks: int, block: tuple[int, int], args: tuple[Argument, ...]) -> None:
        """Start the kernel on the device's current stream. `blocks` is at least 1."""


def packed(args: Iterable[Any]) -> tuple[np.generic, ...]:
    """The arguments as the kernels declare them: pointers, `i64` and `float`. CuPy checks none of this."""
    return tuple([arg if type(arg) in _PACKED else _PACKERS.get(type(arg), _pointer)(arg) for arg in args])


def _pointer(tensor: torch.Tensor) -> np.uint64:
    return _unsigned(address(tensor))  # A kernel writes only to tensors that it has allocated.


# Addresses repeat from step to step, and looking a NumPy scalar up is faster than making it.
_unsigned = functools.lru_cache(maxsize=4096)(np.uint64)
_PACKED = frozenset([np.int64, np.float32])
_PACKERS: dict[type, Callable[[Any], np.generic]] = {
    int: np.int64,
    bool: np.int64,
    float: np.float32,
    type(None): {None: np.uint64(0)}.__getitem__,
}


def pack_width(tensors: Sequence[torch.Tensor | None], *steps: int) -> int:
    """How many elements to move at once: 16 bytes if the tensors' starts and all `steps` allow, else one."""
    assert tensors[0] is not None
    itemsize = tensors[0].itemsize
    bits = 0
    for tensor in tensors:
        bits |= 0 if tensor is None else address(tensor)
    for step in steps:
        bits |= step * itemsize
    return 1 if bits % PACK_BYTES else PACK_BYTES // itemsize


def float_bits(*operands: torch.Tensor | None) -> int:
    """One bit for each small operand, from the lowest: set if it is float32, else it has the element type."""
    return sum(1 << at for at, t in enumerate(operands) if t is not None and t.dtype == torch.float32)


def row_strides(tensor: torch.Tensor | None) -> tuple[int, int]:
    """The steps between samples and between tokens of `[batch, tokens, ...]`. Broadcast ones are zero."""
    if tensor is None:
        return 0, 0
    return tensor.stride(0) * (tensor.shape[0] > 1), tensor.stride(1) * (tensor.shape[1] > 1)


def row_block(packs: int) -> tuple[int, int]:
    """For rows.cuh: the threads that share a row, each with two to four of its packs, and a block's rows."""
    lanes = min(BLOCK, 1 << (ceil_div(packs, 4) - 1).bit_length())
    return lanes, BLOCK // lanes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocks_for(count: int, width: int) -> int:
    """The grid that gives each thread one pack; past the largest grid, threads loop."""
    return min(ceil_div(count, BLOCK * width), MOST_BLOCKS)

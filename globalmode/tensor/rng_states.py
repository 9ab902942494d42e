"""Recognising the state of a random number generator, which has to stay a plain tensor.

`Generator.set_state` reads its argument straight from memory, past every hook. Bytes that merely have the
length of a state stay plain too, which changes no value.
"""

from functools import cache

import torch

_PHILOX_BYTES = 16  # a seed and an offset, on CUDA


def is_rng_state(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.ndim == 1 and len(tensor) in _lengths()


@cache
def _lengths() -> tuple[int, ...]:
    host = len(torch.Generator().get_state())
    return (host, _PHILOX_BYTES) if torch.cuda.is_available() else (host,)

"""Which GPU is this rank's own.

CUDA reads `CUDA_VISIBLE_DEVICES` and its allocator's settings once, when it starts, and scripts set them in
their first lines. So nothing here starts it before the program does, as even `cuda.is_available()` would.
"""

import os
import warnings
from typing import Any

import torch

from globalmode._torch.cuda import queued_cuda_seed, when_cuda_starts

_local_rank: int | None = None
_local_size = 1
_visible_at_launch: str | None = None
_own: int | None = None


def count() -> int:
    """How many GPUs there are, though a leader's script is shown one."""
    return int(getattr(torch.cuda.device_count, "true_count", torch.cuda.device_count)())


def assign(local_rank: int, local_size: int) -> None:
    """From when CUDA starts, "cuda" is this rank's GPU. Ranks share if there are too few."""
    global _local_rank, _local_size, _visible_at_launch
    _local_rank, _local_size = local_rank, local_size
    _visible_at_launch = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_initialized():
        own()
    else:
        when_cuda_starts(lambda: torch.cuda.set_device(local_rank % count()))


def release() -> None:
    """This process is on its own again, and may change its GPU."""
    global _local_rank, _own
    _local_rank = _own = None


def own() -> int:
    """The index of this rank's GPU. It is fixed at the first call, as scripts change the current device."""
    global _own
    if _local_rank is None:
        return torch.cuda.current_device()
    if _own is None:
        # GPU 0 is where a program that has not chosen ends up.
        chosen = torch.cuda.current_device() or _local_rank % count()
        is_too_late = torch.cuda.memory_allocated(0) > torch.cuda.memory_allocated(chosen)
        _own = 0 if is_too_late else chosen
        torch.cuda.set_device(_own)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if is_too_late:
            warn_of_first_gpu()
        elif visible != _visible_at_launch and 0 < count() < _local_size:
            warnings.warn(
                f"the script set CUDA_VISIBLE_DEVICES={visible}, so {_local_size} ranks share "
                f"{count()} GPU(s), which is slow. Remove that line, or start fewer ranks.",
                stacklevel=1,
            )
    return _own


def warn_of_first_gpu() -> None:
    warnings.warn(
        "several ranks put tensors on one GPU before global mode chose theirs, so they stay on it, which is "
        'slow. Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first, and move the model to '
        '"cuda" with no index.',
        stacklevel=1,
    )


def are_enough() -> bool:
    """Whether this machine has a GPU for each of its ranks."""
    return _local_size <= count()


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, when waiting for the GPU or asking an event is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def random_state() -> torch.Tensor | int:
    """The state of this rank's generator or, before CUDA has started, a seed that stands for it."""
    if torch.cuda.is_initialized():
        return torch.cuda.get_rng_state(own())
    seed = queued_cuda_seed()
    return torch.initial_seed() if seed is None else seed


def set_random_state(state: Any) -> None:
    if isinstance(state, int):
        torch.cuda.manual_seed_all(state)
    elif torch.cuda.is_available():
        torch.cuda.set_rng_state(state, own())

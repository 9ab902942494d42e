"""Generators that would take their seed from the system: all ranks take the first rank's."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from globalmode.comm import objects
from globalmode.script import one_rank

_draws_in_worker = itertools.count()


def shared_seed() -> int | None:
    """Fresh entropy that is the same on every rank, or None where ranks cannot agree on any."""
    if one_rank.can_meet():
        return int(objects.broadcast_object(np.random.SeedSequence().entropy))  # type: ignore[arg-type]
    # Each rank's worker loads the same samples, and has the same seed, which changes with every epoch.
    if not one_rank.is_only_rank() and (worker := get_worker_info()) is not None:
        return worker.seed << 64 | next(_draws_in_worker)
    return None


def seeded(keyword: str, bits: int = 128) -> Callable[..., Any]:
    """An adapter for a function whose first argument is a seed that may be None."""

    def adapter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get(keyword)
        if given is None and kwargs.get("key") is None and (seed := shared_seed()) is not None:
            kwargs.pop(keyword, None)
            args = (seed if bits == 128 else hash(seed) % (1 << bits), *args[1:])
        return function(*args, **kwargs)

    return adapter


def torch_seed(function: Callable[[], int]) -> int:
    if (seed := shared_seed()) is None:
        return function()
    return torch.manual_seed(hash(seed)).initial_seed()

"""What the engine remembers of each call of a torch function, so that a repeated one costs one lookup."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from globalmode.cache import Cache


@dataclass(slots=True)
class KnownCall:
    call_hash: int | None
    """For the agreement check. None if one rank may make the call alone."""
    is_for_fast_path: bool
    minds_grad: bool
    """Whether it must go through autograd after all if one of its tensors requires a gradient."""
    is_tried: bool = False
    shortcut: Callable[..., Any] | None = None


KNOWN_CALLS: Cache[tuple[Any, ...], KnownCall] = Cache()

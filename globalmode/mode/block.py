"""What a `with global_mode(...)` block asks for, and which block a thread is in."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from globalmode import _torch
from globalmode.layouts import Placement
from globalmode.sbp import Sbp, auto, broadcast
from globalmode.tensor.crossings import target_layout
from globalmode.tensor.sharding import Sharding


@dataclass(frozen=True)
class Block:
    """What `current_global_mode()` returns. A disabled block has no placement and an empty sbp."""

    is_enabled: bool
    placement: Placement | None = None
    sbp: tuple[Sbp, ...] = ()
    # Whether the placement was given. If not, tensors stay on the devices that the code asks for.
    moves: bool = field(default=False, repr=False)
    splits: bool = field(default=False, repr=False)  # whether heavy work splits whole tensors
    adopts_stock: bool = field(default=False, repr=False)

    @property
    def is_explicit(self) -> bool:
        return self.is_enabled and self.sbp[0] != auto

    def sharding(self, shape: tuple[int, ...], device_type: str, *, can_sum: bool = True) -> Sharding:
        """The block's layout for a new tensor: broadcast along any axis whose sbp it cannot have."""
        assert self.placement is not None
        sbp = tuple(
            entry
            if (entry.dim is None and can_sum)
            or (entry.dim is not None and -len(shape) <= entry.dim < len(shape))
            else broadcast
            for entry in self.sbp
        )
        layout = target_layout(self.placement.with_type(device_type), sbp, shape)
        return Sharding(layout)


DISABLED = Block(False)


class _Thread(threading.local):
    mode: Any = None
    """The thread's `TorchFunctionMode`, while it is in a block."""


thread = _Thread()


def current_global_mode() -> Block:
    """The innermost block of this thread: `.is_enabled`, `.placement` and `.sbp`."""
    return DISABLED if thread.mode is None else thread.mode.block


@contextmanager
def suspended() -> Iterator[None]:
    """As if the thread were in no block: nothing is intercepted."""
    # Autograd's own threads have the mode on their stack, though not in `thread`.
    active = [mode for mode in _torch.function_modes() if isinstance(getattr(mode, "block", None), Block)]
    own, thread.mode = thread.mode, None
    for mode in active:
        _torch.remove_mode(mode)
    try:
        yield
    finally:
        thread.mode = own
        for mode in active:
            mode.__enter__()


@contextmanager
def splitting_nothing() -> Iterator[None]:
    """The present block, except that no tensor is made global or split."""
    mode, block = thread.mode, current_global_mode()
    if not block.is_enabled:
        yield
        return
    mode.blocks.append(replace(block, sbp=(auto,) * len(block.sbp), splits=False, adopts_stock=False))
    mode.enter(mode.blocks[-1])
    try:
        yield
    finally:
        mode.blocks.pop()
        mode.enter(block)


def _leave_blocks() -> None:
    if thread.mode is not None:
        thread.mode.blocks[:] = [DISABLED] * len(thread.mode.blocks)
        thread.mode.enter(DISABLED)


os.register_at_fork(after_in_child=_leave_blocks)  # DataLoader workers stay local

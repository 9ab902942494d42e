"""What a `with global_mode(...)` block asks for, and which block the running code is in."""

import sys
import threading
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from types import FrameType

import torch

from globalmode import _torch
from globalmode._torch import modes
from globalmode.forks import register_at_fork
from globalmode.layouts import Placement
from globalmode.mode import owners
from globalmode.sbp import Sbp, auto, broadcast
from globalmode.tensor.sharding import Sharding, target_layout


@dataclass(frozen=True)
class Block:
    """What `current_global_mode()` returns. A disabled block has no placement and an empty sbp."""

    is_enabled: bool
    placement: Placement | None = None
    sbp: tuple[Sbp, ...] = ()
    # Whether the placement was given. If not, tensors stay on the devices that the code asks for.
    moves: bool = field(default=False, repr=False)
    splits: bool = field(default=False, repr=False)  # whether heavy work splits whole tensors
    replays: bool = field(default=False, repr=False)  # whether calls of modules become programs unasked
    within_samples: bool | None = field(default=False, repr=False)  # None: where that pays

    @cached_property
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


@dataclass(eq=False)
class Entry:
    """One opening of a block."""

    block: Block
    mode: "OpenBlocks"
    generator: FrameType | None = None
    """The frame of the generator that it belongs to, if any."""
    around: "Entry | None" = None
    """For a task's block: the generator's block inside which it was opened, if any."""

    def is_around(self, frame: FrameType | None) -> bool:
        """Whether the code in `frame`, which is running in this thread, is inside this block."""
        if self.generator is None:
            return self.mode is thread.mode and (self in self.mode.of_thread or self in _in_task.get())
        while frame is not None and frame is not self.generator:
            frame = frame.f_back
        return frame is not None


_in_task: ContextVar[tuple[Entry, ...]] = ContextVar("globalmode_blocks", default=())


class OpenBlocks(torch.overrides.TorchFunctionMode):
    """A thread's open blocks. It is on torch's stack of modes for as long as there are any.

    A block belongs to the generator that opens it, or else to the asyncio task, or else to the thread.
    A task's blocks are in a context variable, so the tasks that it starts inherit them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self.of_thread: list[Entry] = []
        self.of_generators: dict[FrameType, list[Entry]] = {}
        self.of_tasks: set[weakref.ref[Entry]] = set()  # alive while any task has them
        self.varies = False
        """Whether the block can change with no block being opened or closed."""
        self.in_backward: Block | None = None
        """The block in which the running backward pass began."""
        self.grids: dict[int, Placement] = {}
        """By their number of samples, the grids on which batches have been cut. Only speed depends on it."""

    @property
    def block(self) -> Block:
        return self.innermost() or DISABLED

    def innermost(self) -> Block | None:
        """The block of the running code, if it is in one."""
        if self.varies:
            if self.in_backward is not None and threading.get_ident() != self.thread:
                return self.in_backward  # autograd's threads have neither the caller's frames nor its task
            running, inherited = self._running_generator(), _in_task.get()
            if inherited and inherited[-1].mode is self and running in (None, inherited[-1].around):
                return inherited[-1].block
            if running is not None:
                return running.block
        return self.of_thread[-1].block if self.of_thread else None

    def _running_generator(self) -> Entry | None:
        """The last block of the innermost generator on the call stack that has any."""
        generators = self.of_generators
        for generator in tuple(generators):
            if generator.f_back is not None:  # it is running, though perhaps in another thread
                frame: FrameType | None = sys._getframe(2)
                while frame is not None and frame not in generators:
                    frame = frame.f_back
                return None if frame is None else generators[frame][-1]
        return None

    def open(self, block: Block, caller: FrameType) -> Entry:
        entry, running, inherited = Entry(block, self), self._running_generator(), _in_task.get()
        owner = owners.owner_of(caller, past_modules=running is not None)
        if owner is not None and not owners.is_coroutine(owner):
            entry.generator = owner
            self.of_generators.setdefault(owner, []).append(entry)
        elif owner is not None or (inherited and inherited[-1].mode is self):
            entry.around = running
            _in_task.set((*inherited, entry))
            self.of_tasks.add(weakref.ref(entry, self._forget))
        else:
            self.of_thread.append(entry)
        self.update()
        return entry

    def close(self, entry: Entry) -> None:
        """Blocks may close in any order, and from any thread, as when a generator is collected."""
        if entry.generator is not None:
            if self.of_generators[entry.generator] == [entry]:
                del self.of_generators[entry.generator]
            else:
                self.of_generators[entry.generator].remove(entry)
        elif entry in self.of_thread:
            self.of_thread.remove(entry)
        else:
            _in_task.set(tuple(other for other in _in_task.get() if other is not entry))
        self.update()

    def _forget(self, entry: "weakref.ref[Entry]") -> None:
        self.of_tasks.remove(entry)
        self.update()

    def update(self) -> None:
        """Called after every change."""
        self.varies = bool(self.of_generators or self.of_tasks)
        if self.of_thread and not self.varies:
            return
        # torch sets a mode aside while it handles a call, and puts it back. A later change then removes it.
        if thread.mode is not self or self not in _torch.function_modes() or _torch.in_backward():
            return
        if self.varies:
            modes.sink(self)
        else:
            thread.mode = None
            _torch.remove_mode(self)


class _Thread(threading.local):
    mode: OpenBlocks | None = None


thread = _Thread()


def current_global_mode() -> Block:
    """The innermost block of the running code: `.is_enabled`, `.placement` and `.sbp`."""
    return DISABLED if thread.mode is None else thread.mode.block


def is_in_block() -> bool:
    """Whether the running code is in any block, if only `global_mode(False)`."""
    return thread.mode is not None and thread.mode.innermost() is not None


def _leave_blocks() -> None:
    mode = thread.mode
    if mode is not None:
        of_tasks = filter(None, [entry() for entry in mode.of_tasks])
        for entry in chain(mode.of_thread, of_tasks, *mode.of_generators.values()):
            entry.block = DISABLED
        mode.update()


register_at_fork(after_in_child=_leave_blocks)  # DataLoader workers stay local

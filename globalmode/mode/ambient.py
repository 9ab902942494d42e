"""`global_mode()` for a whole program: in this thread, and in every thread that is started from now on."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from globalmode import _torch
from globalmode._torch import guards, modes
from globalmode.comm import world
from globalmode.forks import register_at_fork
from globalmode.mode.block import Block, Entry, OpenBlocks, thread
from globalmode.mode.context import Mode, default_block

_block: Block | None = None
_entries: WeakKeyDictionary[OpenBlocks, Block | None] = WeakKeyDictionary()
"""The mode of each thread that takes part, with the block that it has from here."""
_lock = threading.Lock()


def enable() -> None:
    global _block
    _patch_threads()
    disable()
    with _lock:
        _block = default_block()
        for mode in list(_entries):
            _open(mode)
    _join()


def disable() -> None:
    """Other threads keep their modes, which let everything through, for a later `enable`."""
    global _block
    with _lock:
        _block = None
        for mode in list(_entries):
            _close(mode)


def _own_mode() -> OpenBlocks:
    if thread.mode is None:
        thread.mode = Mode().__enter__()  # type: ignore[no-untyped-call]
        modes.sink(thread.mode)
    return thread.mode


def _join() -> None:
    with _lock:
        if _block is not None and _entries.get(mode := _own_mode()) is None:
            _open(mode)


def _open(mode: OpenBlocks) -> None:
    assert _block is not None
    _entries[mode] = _block
    mode.of_thread.insert(0, Entry(_block, mode))
    mode.update()


def _close(mode: OpenBlocks) -> None:
    if _entries.get(mode) is not None:
        _entries[mode] = None
        mode.close(mode.of_thread[0])


@functools.cache
def _patch_threads() -> None:
    """torch keeps its modes by thread, and has no hook for new threads."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_in_global_mode(self: threading.Thread) -> None:
        if _block is not None and self.ident is None and not world.is_working_alone():
            vars(self)["run"] = functools.partial(_run, self, self.run)
        start(self)

    threading.Thread.start = start_in_global_mode  # type: ignore[method-assign]


def _run(owner: threading.Thread, run: Callable[[], None]) -> None:
    del vars(owner)["run"]
    _join()
    try:
        run()
    finally:
        with _lock:
            if thread.mode is not None:
                _close(mode := thread.mode)
                _entries.pop(mode, None)
                mode.update()


def _in_child() -> None:
    global _block, _lock
    _block, _lock = None, threading.Lock()


register_at_fork(after_in_child=_in_child)


class Surroundings(NamedTuple):
    """The modes around a call, for a follower to make it under the same."""

    block: Block | None
    default_devices: list[str]


def surroundings() -> Surroundings:
    devices = [mode.device.type for mode in _torch.function_modes() if guards.is_default_device_mode(mode)]
    return Surroundings(None if thread.mode is None else thread.mode.innermost(), devices)


@contextmanager
def within(around: Surroundings) -> Iterator[None]:
    with ExitStack() as stack:
        if around.block is not None:
            entry = Entry(around.block, _own_mode())
            entry.mode.of_thread.append(entry)
            entry.mode.update()
            stack.callback(entry.mode.close, entry)
        for device_type in around.default_devices:
            stack.enter_context(torch.device(world.local_device(device_type)))
        yield

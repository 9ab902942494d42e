"""A rank other than the first: run the items that arrive, until the first rank says to stop."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from globalmode.comm import world
from globalmode.comm.mail import Mail
from globalmode.errors import GlobalModeError
from globalmode.mapping.task import Outcome, Task


class Item(NamedTuple):
    position: int
    data: bytes


class Result(NamedTuple):
    """For ranks that run the script too."""

    position: int
    data: bytes


class Interrupt(NamedTuple):
    """The leader's script has had Ctrl-C, which its followers do not get."""


class End(NamedTuple):
    """All ranks are idle. There are `total` items, or there is an `error`, or else more may come."""

    total: int | None = None
    error: bytes | None = None


class Worker:
    def __init__(self, task: Task, timeout: float, keep: Callable[[Result], object] = id) -> None:
        self._task, self._keep, self._inbox = task, keep, queue.SimpleQueue[Item | None]()
        self._mail = Mail(world.link(), [0], timeout, self._deliver)
        self._is_running = self._is_interrupted = False
        self._end: End | GlobalModeError | None = None

    def serve(self) -> End | GlobalModeError:
        """Gives the first rank's last word, or how it was lost."""
        with self._interruptible():
            self._mail.open()
            try:
                end = self._run_items()
            except BaseException as error:  # Ctrl-C, between items. The first rank tells all to raise it.
                self._mail.send(0, Outcome(-1, world.rank(), self._task.pack_error(error), has_failed=True))
                end = self._run_items()
            self._mail.close()
        return end

    def _run_items(self) -> End | GlobalModeError:
        while self._end is None:
            if (item := self._inbox.get()) is None:
                continue
            try:
                self._is_running = True
                if self._is_interrupted:
                    raise KeyboardInterrupt
                outcome, _ = self._task.run(*item)
            finally:
                self._is_running = False
            self._mail.send(0, outcome)
        return self._end

    def _deliver(self, _: int, message: Any) -> None:
        if isinstance(message, Interrupt):
            self._is_interrupted = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif isinstance(message, Result):
            self._keep(message)
        elif isinstance(message, Item):
            self._inbox.put(message)
        else:
            self._end = self._end or message
            self._inbox.put(None)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            if self._is_running and self._is_interrupted:
                raise KeyboardInterrupt

        outer = signal.signal(signal.SIGINT, interrupt) if world.is_led else None
        try:
            yield
        finally:
            if outer is not None:
                signal.signal(signal.SIGINT, outer)

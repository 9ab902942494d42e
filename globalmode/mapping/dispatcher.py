"""The first rank's queue. Its mail threads give a rank the next item as soon as that has finished one."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from globalmode.comm import world
from globalmode.comm.mail import Mail
from globalmode.errors import GlobalModeError, RankTimeoutError
from globalmode.mapping.task import Outcome
from globalmode.mapping.worker import End, Interrupt, Item, Result


class Dispatcher:
    """Items start in order. The callbacks are called under `changed`, in any thread, and must not raise."""

    def __init__(self, on_outcome: Callable[[Outcome], None], on_loss: Callable[[], None]) -> None:
        self.changed = threading.Condition()
        self.waiting: deque[Item] = deque()
        self.waiting_bytes = self.bytes_sent = 0
        self.running: dict[int, int] = {}
        """The position of each other rank's item."""
        self.lost: tuple[int | None, GlobalModeError] | None = None
        """The position that a lost rank was at, and the error."""
        self.is_stopped = False
        self._on_outcome, self._on_loss = on_outcome, on_loss
        self._mail: Mail | None = None
        self._peers: list[int] = []
        self._is_closing, self._closing = False, threading.RLock()

    @property
    def is_open(self) -> bool:
        return self._mail is not None

    def open(self) -> None:
        """The other ranks are about to call `Worker.serve`."""
        link = world.link()
        with self.changed:
            self._mail, self._peers = Mail(link, link.peers, link.timeout, self._receive), list(link.peers)
            self._mail.open()
            link.reclaim = self.close
            self._link = link
            self._hand_out()

    def add(self, item: Item) -> None:
        with self.changed:
            self.waiting.append(item)
            self.waiting_bytes += len(item.data)
            self._hand_out()

    def take(self) -> Item | None:
        with self.changed:
            if self.is_stopped or not self.waiting:
                return None
            self.waiting_bytes -= len(self.waiting[0].data)
            return self.waiting.popleft()

    def finish(self, outcome: Outcome) -> None:
        with self.changed:
            self.is_stopped |= outcome.has_failed
            self._on_outcome(outcome)
            if not outcome.has_failed and not world.is_led:
                self._tell_all(Result(outcome.position, outcome.data))
            self.changed.notify_all()

    def interrupt(self) -> None:
        with self.changed:
            self.is_stopped = True
            if world.is_led:  # A launcher passes Ctrl-C on to each rank that runs the script.
                self._tell_all(Interrupt())

    def drain(self) -> None:
        """Wait for the items that are running."""
        with self.changed:
            self.changed.wait_for(lambda: not self.running)

    def close(self, end: End = End()) -> None:  # noqa: B008
        """Let the other ranks finish their items and go. `open` can follow, for those that are waiting."""
        if (
            mail := self._mail
        ) is None or mail.is_own_thread():  # The garbage collector may run in any thread.
            return
        with self._closing:
            if self._mail is not mail:  # Another thread has closed it meanwhile.
                return
            self._is_closing = True
            self.drain()
            with self.changed:
                self._tell_all(end)
                self._peers = []
            mail.close()
            with self.changed:
                self.abandon()
                self.changed.notify_all()

    def abandon(self) -> None:
        if self._link.reclaim == self.close:
            self._link.reclaim = None
        self._mail, self._peers, self._is_closing = None, [], False

    def _hand_out(self) -> None:
        for peer in self._peers:
            if peer not in self.running and not self._is_closing and (item := self.take()) is not None:
                self.running[peer] = item.position
                self._tell(peer, item)

    def _tell_all(self, message: Any) -> None:
        for peer in self._peers:
            self._tell(peer, message)

    def _tell(self, peer: int, message: Any) -> None:
        assert self._mail is not None
        self.bytes_sent += len(getattr(message, "data", b""))
        self._mail.send(peer, message)

    def _receive(self, peer: int, message: Outcome | GlobalModeError) -> None:
        with self.changed:
            position = self.running.pop(peer, None)
            if isinstance(message, Outcome):
                self.bytes_sent += len(message.data)
                self.finish(message)
                self._hand_out()
                return
            # After a timeout gloo drops all of its connections, so that the other ranks seem lost too.
            if self.lost is None or isinstance(message, RankTimeoutError):
                self.lost = position, message
                self._on_loss()
            self.is_stopped = True
            self._peers = [other for other in self._peers if other != peer]
            self.changed.notify_all()

"""Messages between two ranks at any time, for work that does not go in step.

Gloo can only wait for one message at a time, so each peer has a thread that reads and one that writes.
An idle writer sends a heartbeat: a rank that is busy for hours is then told from one that has stalled.
"""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from globalmode import _torch
from globalmode.comm.link import MAIL_TAG, Link
from globalmode.errors import GlobalModeError, RankLostError, RankTimeoutError

_HEAD = 8  # bytes, for the length
_ROOM = 64 << 10
"""This much of a message comes with its length. A second transfer brings the rest."""


class Mail:
    """Both ends must open it, and both must close it before either opens another.

    `deliver(peer, message)` is called in the peer's own thread. If the peer is lost, the last message is a
    `GlobalModeError`. Heartbeats go by `timeout`, which should be the shortest of any rank.
    """

    def __init__(
        self, link: Link, peers: Sequence[int], timeout: float, deliver: Callable[[int, Any], None]
    ) -> None:
        self._link, self._deliver, self._beat = link, deliver, min(timeout / 4, 5.0)
        self._outboxes: dict[int, queue.SimpleQueue[bytes | None]] = {p: queue.SimpleQueue() for p in peers}
        self._threads = [
            threading.Thread(target=job, args=(peer,), name="globalmode-mail", daemon=True)
            for peer in peers
            for job in (self._read, self._write)
        ]

    def open(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, peer: int, message: Any) -> None:
        """From any thread, and without waiting."""
        self._outboxes[peer].put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def close(self) -> None:
        """Wait until all is sent, and until each peer has closed its end or is lost."""
        for outbox in self._outboxes.values():
            outbox.put(None)
        for thread in self._threads:
            thread.join()
        self._deliver = lambda peer, message: None  # Its owner refers to this, and would never be freed.

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _write(self, peer: int) -> None:
        data: bytes | None = b""
        with suppress(GlobalModeError):  # The reader learns of it too.
            while data is not None:
                try:
                    data = self._outboxes[peer].get(timeout=self._beat)
                except queue.Empty:
                    data = b""
                length, body = (-1, b"") if data is None else (len(data), data)
                self._move(
                    self._link.gloo.send, peer, bytearray(length.to_bytes(_HEAD, signed=True) + body[:_ROOM])
                )
                if length > _ROOM:
                    self._move(self._link.gloo.send, peer, bytearray(memoryview(body)[_ROOM:]))

    def _read(self, peer: int) -> None:
        first = bytearray(_HEAD + _ROOM)
        try:
            while True:
                self._move(self._link.gloo.recv, peer, first)
                if (length := int.from_bytes(first[:_HEAD], signed=True)) < 0:
                    return
                if rest := bytearray(max(length - _ROOM, 0)):
                    self._move(self._link.gloo.recv, peer, rest)
                if length:
                    self._deliver(peer, pickle.loads(first[_HEAD : _HEAD + length] + rest))
        except GlobalModeError as error:
            self._deliver(peer, error)

    def _move(self, start: Callable[..., _torch.Work], peer: int, memory: bytearray) -> None:
        timeout, began = self._link.timeout, time.monotonic()
        try:
            with _torch.unseen():
                data = torch.frombuffer(memory, dtype=torch.uint8)
                _torch.unprofiled(start, [data], peer, MAIL_TAG).wait(timedelta(seconds=timeout + 0.01))
        except RuntimeError:
            if time.monotonic() - began < timeout:
                raise RankLostError(f"rank {peer} ended or lost the connection") from None
            raise RankTimeoutError(
                f"rank {peer} gave no sign of life for {timeout:g} s (--timeout or GLOBALMODE_TIMEOUT)"
            ) from None

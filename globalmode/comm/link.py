"""This rank's connections to the others: rounds of short messages, and transfers of any length.

Every collective opens with a round, in which each rank sends one message to every other, or for a halo to its
neighbours. The receive for it is always posted already, with room for the longest message allowed. So ranks
that disagree about what comes next still understand each other, where gloo would abort over a wrong length.
"""

import contextlib
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import Store

from globalmode import _torch
from globalmode.comm.source_lines import caller
from globalmode.errors import GlobalModeError, RankLostError, RankTimeoutError

Message = tuple[int, torch.Tensor]
"""A peer, and the one-dimensional uint8 tensor that goes to it or is filled by it."""
Works = list[tuple[int, "_torch.Work"]]
"""Messages under way, each with its peer."""

_ROUND_TAG, _TRANSFER_TAG, SUM_TAG, COMMAND_TAG, MAIL_TAG = range(5)
_WIRE_HEADER = struct.Struct("<5q")  # How many messages the peer has been sent, then a Header.
_LENGTH = struct.Struct("<q")


class Header(NamedTuple):
    """What a message of a round says before its body. The link gives the fields no meaning."""

    signature: int
    ready: int
    length: int
    is_for_all: bool = True


class _Mailbox:
    """The memory of one message, seen as a tensor by gloo and as bytes by Python."""

    def __init__(self, room: int) -> None:
        self.memory = bytearray(_WIRE_HEADER.size + room)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)
            self.head = self.tensor[: _WIRE_HEADER.size]


class Link:
    """Gloo among all ranks, for host memory; `nccl` is a group for GPUs where every rank has its own."""

    def __init__(self, gloo: Any, timeout: float, store: Store | None = None) -> None:
        self.gloo = gloo
        self.store = store
        """Where the ranks met. It outlives torch's default group."""
        self.nccl: Any = None
        self.nccl_is_open = self.nccl_is_ruled_out = False
        self.rank: int = gloo.rank()
        self.size: int = gloo.size()
        self.timeout = timeout
        self.thread: int | None = threading.get_ident()
        """The thread that makes the collectives. Under a leader it is None, since any may."""
        self.before_waiting: Callable[[], None] = lambda: None
        """A leader sends the commands that it has held back, which its followers need to catch up."""
        self.after_raising: Callable[[], object] = lambda: None
        """A leader calls its followers to a round, to which they might not come for long."""
        self.reclaim: Callable[[], None] | None = None
        """While followers work on their own, a leader has to call this before its next command."""
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.room = max(2048, min(64 << 10, (4 << 20) // self.size))
        """The longest body of a round's message, in bytes."""
        self.broken: GlobalModeError | None = None
        self.is_in_round = False
        self._outboxes = {peer: _Mailbox(self.room) for peer in self.peers}
        # Two each, since the next round's message may arrive while this round's is being read.
        self._inboxes = {peer: (_Mailbox(self.room), _Mailbox(self.room)) for peer in self.peers}
        self._posted, self._heard = dict.fromkeys(self.peers, 0), dict.fromkeys(self.peers, 0)
        self._sends: dict[int, _torch.Work] = {}
        self._receives: dict[int, _torch.Work] = {}
        self._early: dict[int, Header] = {}
        """Messages for a round of all ranks, which came in place of a neighbour's."""
        self._unawaited: deque[tuple[_torch.Work, _Mailbox]] = deque(maxlen=4 * self.size)
        for peer in self.peers:
            self._listen(peer)

    # Rounds: post(), then collect() or collect_from(), then body() or unpack().

    def post(
        self,
        signature: int,
        ready: int,
        bodies: Mapping[int, Sequence[torch.Tensor]],
        neighbours: Sequence[int] | None = None,
    ) -> None:
        """Send this rank's message to every peer, or to its `neighbours` alone, without waiting."""
        if self.broken is not None:
            raise type(self.broken)(f"the ranks cannot communicate since an earlier error: {self.broken}")
        if self.is_in_round:
            self.broken = GlobalModeError(
                f"the collective at {caller()} began while another was unfinished, after an interrupt or "
                "from two threads at once. The ranks are out of step: start the program again."
            )
            raise self.broken
        self.before_waiting()
        self.is_in_round = True
        for peer in self.peers if neighbours is None else neighbours:
            if peer in self._sends:  # Only after an error. The peer may not have taken that message yet.
                self._unawaited.append((self._sends.pop(peer), self._outboxes[peer]))
                self._outboxes[peer] = _Mailbox(self.room)
            outbox, end = self._outboxes[peer], _WIRE_HEADER.size
            for part in bodies.get(peer, ()):
                start, end = end, end + part.numel()
                outbox.tensor[start:end].copy_(part)
            length = end - _WIRE_HEADER.size
            self._posted[peer] += 1
            fields = self._posted[peer], signature, ready, length, neighbours is None
            _WIRE_HEADER.pack_into(outbox.memory, 0, *fields)
            try:
                message = outbox.tensor[:end] if length else outbox.head
                self._sends[peer] = _torch.unprofiled(self.gloo.send, [message], peer, _ROUND_TAG)
            except RuntimeError:
                pass  # The peer has left. collect() finds its last message, or that there is none.

    def absent(self, among: Iterable[int] | None = None) -> list[int]:
        """The peers whose next message has not begun to arrive."""
        return sorted(
            peer
            for peer in (self.peers if among is None else among)
            if _WIRE_HEADER.unpack_from(self._inbox(peer, 1).memory)[0] != self._heard[peer] + 1
        )

    def collect(self, only: Iterable[int] | None = None) -> dict[int, Header]:
        """Wait for this round's messages, or `only` some peers'. Peers that are gone have no entry.

        A peer that has written to its neighbours alone finds this rank's message, and then joins this round.
        """
        deadline, headers = time.monotonic() + self.timeout, {}
        waiting = [peer for peer in (self.peers if only is None else only) if peer not in self._early]
        for position, peer in enumerate(waiting):
            while (header := self._hear(peer, deadline, waiting[position:])) and not header.is_for_all:
                pass
            if header is not None:
                headers[peer] = header
                self._finished(self._sends.pop(peer, None), deadline)
        headers |= self._early
        self._early, self.is_in_round = {}, False
        return headers

    def collect_from(self, neighbours: Sequence[int]) -> dict[int, Header]:
        """As `collect`, after posting to `neighbours`. A message for all is also kept for `collect`."""
        deadline, headers = time.monotonic() + self.timeout, {}
        for position, peer in enumerate(neighbours):
            if (header := self._hear(peer, deadline, neighbours[position:])) is not None:
                headers[peer] = header
                if header.is_for_all:
                    self._early[peer] = header
                self._finished(self._sends.pop(peer, None), deadline)
        self.is_in_round = False
        return headers

    def _hear(self, peer: int, deadline: float, awaited: Sequence[int]) -> Header | None:
        if not self._finished(self._receives.pop(peer, None), deadline):
            if time.monotonic() >= deadline:
                raise self._stalled(self.absent(awaited) or [peer], "did not arrive")
            return None
        self._heard[peer] += 1
        self._listen(peer)
        return Header(*_WIRE_HEADER.unpack_from(self._inbox(peer).memory)[1:])

    def _inbox(self, peer: int, ahead: int = 0) -> _Mailbox:
        return self._inboxes[peer][(self._heard[peer] + ahead) % 2]

    def body(self, peer: int) -> bytes:
        memory = self._inbox(peer).memory
        return bytes(memory[_WIRE_HEADER.size : _WIRE_HEADER.size + _WIRE_HEADER.unpack_from(memory)[3]])

    def unpack(self, peer: int, parts: Sequence[torch.Tensor]) -> None:
        """Fill `parts` from the body of the peer's message."""
        inbox, end = self._inbox(peer).tensor, _WIRE_HEADER.size
        for part in parts:
            start, end = end, end + part.numel()
            part.copy_(inbox[start:end])

    def _listen(self, peer: int) -> None:
        with contextlib.suppress(RuntimeError):  # The peer has left; the next round says so.
            inbox = self._inbox(peer, 1).tensor
            self._receives[peer] = _torch.unprofiled(self.gloo.recv, [inbox], peer, _ROUND_TAG)

    # Byte strings of any length: post wrap(data) to every peer, collect(), then unwrap(data).

    def wrap(self, data: bytes | None) -> dict[int, list[torch.Tensor]]:
        """Bodies that carry the length of `data`, and `data` itself if it fits."""
        if not data:
            return {}
        body = from_bytes(_LENGTH.pack(len(data)) + (data if self._fits(len(data)) else b""))
        return {peer: [body] for peer in self.peers}

    def unwrap(self, data: bytes | None, peers: Sequence[int]) -> dict[int, bytes]:
        """What each peer wrapped, if anything. Strings too long for the round are transferred now."""
        found: dict[int, bytes | bytearray] = {}
        receives = []
        for peer in peers:
            if body := self.body(peer):
                (length,) = _LENGTH.unpack_from(body)
                found[peer] = body[_LENGTH.size :] if self._fits(length) else bytearray(length)
                if not self._fits(length):
                    receives.append((peer, torch.frombuffer(found[peer], dtype=torch.uint8)))
        long = from_bytes(data) if data and not self._fits(len(data)) else None
        self.transfer([] if long is None else [(peer, long) for peer in peers], receives)
        return {peer: bytes(string) for peer, string in found.items()}

    def _fits(self, length: int) -> bool:
        return _LENGTH.size + length <= self.room

    # Transfers, whose lengths a round has settled.

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Move host memory. Messages between two ranks match in the order given."""
        self.finish_transfer(self.start_transfer(sends, receives))

    def start_transfer(self, sends: Sequence[Message], receives: Sequence[Message]) -> Works:
        works = []
        for start, messages in (self.gloo.recv, receives), (self.gloo.send, sends):
            for peer, data in messages:
                try:
                    works.append((peer, start([data], peer, _TRANSFER_TAG)))
                except RuntimeError:
                    raise self.lost([peer]) from None
        return works

    def finish_transfer(self, works: Works) -> None:
        for peer, work in works:
            self.wait(work, [peer], "stopped in the middle of a transfer")

    def wait(self, work: _torch.Work, peers: Sequence[int], stall: str) -> None:
        """Wait for work of gloo's with these peers. Its own collectives do not say which peer failed them."""
        deadline = time.monotonic() + self.timeout
        if not self._finished(work, deadline):
            raise self._stalled(peers, stall) if time.monotonic() >= deadline else self.lost(peers)

    # Failures

    @staticmethod
    def _finished(work: "_torch.Work | None", deadline: float) -> bool:
        if work is None:
            return False
        try:
            # Gloo rounds down to milliseconds, and takes zero for no limit.
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.01))
        except RuntimeError:
            return False
        return True

    def lost(self, ranks: Sequence[int], how: str = "ended or lost the connection") -> GlobalModeError:
        self.broken = RankLostError(
            f"rank {self.rank} cannot finish the collective at {caller()}: {named(ranks)} {how}. "
            "The cause is in the output of the rank that ended first."
        )
        return self.broken

    def _stalled(self, ranks: Sequence[int], how: str) -> GlobalModeError:
        self.broken = RankTimeoutError(
            f"rank {self.rank} timed out after {self.timeout:g} s in the collective at {caller()}: "
            f"{named(ranks)} {how}. If that much waiting is expected, raise --timeout or GLOBALMODE_TIMEOUT."
        )
        return self.broken


def named(ranks: Sequence[int]) -> str:
    """
    >>> named([1]), named([1, 3])
    ('rank 1', 'ranks 1, 3')
    """
    if not ranks:
        return "another rank"
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor. Backends refuse some dtypes and mangle others, but not bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

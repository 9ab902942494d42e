"""Moving tensors' bytes between ranks, once a round has shown that they agree.

Callers turn torch function handling off, and pass contiguous tensors on the device that `carries` names.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist

from globalmode.comm import agreement, nccl, startup
from globalmode.comm.link import SUM_TAG, Message
from globalmode.comm.source_lines import caller
from globalmode.errors import RankMismatchError

Parcels = Mapping[int, Sequence[torch.Tensor]]
"""For each peer, uint8 tensors in the order in which both sides list them."""

SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
"""The dtypes that gloo and NCCL both add correctly."""

_WORTH_A_RELAY = 8 << 20


def carries(source_type: str, target_type: str) -> str:
    """The type of device whose memory goes over the wire between two types of device. Every rank asks."""
    return "cuda" if source_type == target_type == "cuda" and nccl.is_usable(startup.link()) else "cpu"


def exchange(
    doing: str, sends: Parcels, receives: Parcels, *, wire: str, may_wait: bool, whole_bytes: int = 0
) -> None:
    """One collective step, which every rank calls. Short messages ride in the round that opens it.

    `whole_bytes`, the size of the whole tensor, must be the same on all ranks.
    """
    link = startup.link()
    room = link.room if wire == "cpu" else -1
    short_sends, long_sends = _by_length(sends, room)
    short_receives, long_receives = _by_length(receives, room)
    may_relay = wire == "cpu" and whole_bytes >= _WORTH_A_RELAY

    def read() -> None:
        for peer, parts in short_receives.items():
            link.unpack(peer, parts)
        if wire != "cpu":
            nccl.transfer(link, long_sends, long_receives)
        elif (long_sends or long_receives) and not may_relay:
            link.transfer(long_sends, long_receives)

    agreement.meet(link, doing, short_sends, source=caller(), may_wait=may_wait, read=read)
    if may_relay and not nccl.relay(link, long_sends, long_receives):  # That takes rounds of its own.
        link.transfer(long_sends, long_receives)


def _by_length(parcels: Parcels, room: int) -> tuple[Parcels, list[Message]]:
    short, long = {}, []
    for peer, parts in parcels.items():
        if sum(map(torch.Tensor.numel, parts)) <= room:
            short[peer] = parts
        else:
            long += [(peer, part) for part in parts]
    return short, long


class Transfer:
    """Messages whose lengths a round has settled, moving in the background. Every rank starts one."""

    def __init__(self, sends: Sequence[Message], receives: Sequence[Message], wire: str) -> None:
        self._link = link = startup.link()
        self._memory = [*sends, *receives]
        self._on_host = link.start_transfer(sends, receives) if wire == "cpu" else []
        self._on_gpu = [] if wire == "cpu" else nccl.start_transfer(link, sends, receives)

    def wait(self) -> None:
        if self._memory and self._link.broken is not None:
            raise type(self._link.broken)(*self._link.broken.args)
        self._link.finish_transfer(self._on_host)
        for work in self._on_gpu:
            work.wait()
        self._memory, self._on_host, self._on_gpu = [], [], []


class Swap:
    """As `exchange`, but the rank can compute until it calls `wait`.

    If every rank's peers `are_neighbours`, with ranks next to its own, it sends nothing to the others.
    """

    def __init__(
        self,
        doing: str,
        sends: Parcels,
        receives: Parcels,
        *,
        wire: str,
        may_wait: bool,
        are_neighbours: bool,
    ) -> None:
        link = startup.link()
        room = link.room if wire == "cpu" else -1
        short_sends, long_sends = _by_length(sends, room)
        short_receives, long_receives = _by_length(receives, room)
        peers = sorted({*sends, *receives})
        self._transfer: Transfer | None = None

        def begin(agreeing: Sequence[int] = peers) -> None:
            for peer in short_receives.keys() & agreeing:
                link.unpack(peer, short_receives[peer])
            out, into = ([m for m in each if m[0] in agreeing] for each in (long_sends, long_receives))
            self._transfer = Transfer(out, into, wire)
            if len(agreeing) < len(peers):  # An error follows, but the neighbour that agrees is waiting.
                self._transfer.wait()

        # NCCL connects in its first transfer, for which it needs all ranks.
        if are_neighbours and link.size > 2 and (wire == "cpu" or link.nccl_is_open):
            agreement.meet_neighbours(link, doing, begin, short_sends, peers)
        else:
            agreement.meet_later(link, doing, begin, short_sends, may_wait)
        if wire != "cpu":  # The hosts are ahead of their GPUs, so they can wait now.
            agreement.settle()

    def wait(self) -> None:
        """Call this before any other collective, also if the work in between has failed."""
        agreement.settle()
        if self._transfer is not None:
            self._transfer.wait()


class AllReduce:
    """A sum over all ranks, in place, that the backend runs in the background.

    If it is `for_leader`, only the first rank gets the sum.
    """

    def __init__(self, doing: str, tensor: torch.Tensor, for_leader: bool = False) -> None:
        self._link = startup.link()
        self._tensor, self._for_leader = tensor, for_leader
        self._term: torch.Tensor | None = None
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._work: dist.Work | None = None
        # A fast rank goes on with its backward pass, and starts the sum at its next collective or wait().
        agreement.meet_later(self._link, doing, self._launch)

    def _launch(self) -> None:
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            if self._tensor.is_cuda:
                self._work = nccl.add_up(self._link, self._tensor, self._for_leader)
            elif not self._for_leader:
                self._work = self._link.gloo.allreduce([self._tensor])
            elif self._link.size > 2:
                self._work = self._link.gloo.reduce(self._tensor, 0)
            elif self._link.rank:  # Between two ranks, gloo's `reduce` takes half as long again.
                self._work = self._link.gloo.send([self._tensor], 0, SUM_TAG)
            else:
                self._term = torch.empty_like(self._tensor)
                self._work = self._link.gloo.recv([self._term], 1, SUM_TAG)

    def wait(self) -> None:
        self._link.before_waiting()
        if self._work is None:
            startup.link()
            agreement.settle()
        if self._work is None:
            raise RankMismatchError(f"the sum awaited at {caller()} never began, as the ranks disagreed.")
        if self._tensor.is_cuda:
            self._work.wait()
        else:
            self._link.wait(self._work, [], "stopped in the middle of a sum")
        if self._term is not None:
            self._tensor.add_(self._term)

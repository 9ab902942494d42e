"""All-gathers and reduce-scatters that go on while the ranks compute, as those of sharded weights do.

Each works on one run of elements, which `extents` cut among all ranks in order. Making one allocates its
memory, so that a rank that has none can say so in the round that callers then hold. After that round every
rank calls `start`, and waiting for a result needs nothing more of another rank's program.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from globalmode.boxing.device_copies import moved
from globalmode.boxing.memory import with_huge_pages
from globalmode.comm import tracing, transport, world
from globalmode.comm.link import Message, as_bytes


class _Pending:
    def __init__(self) -> None:
        self.sends: list[Message] = []
        self.receives: list[Message] = []
        self.transfer: transport.Transfer | None = None

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()


class AllGather(_Pending):
    """It sends a copy, so `own` may be written to meanwhile. `wire` is the answer of `transport.carries`."""

    def __init__(self, own: Tensor, extents: Sequence[int], dtype: torch.dtype, wire: str) -> None:
        super().__init__()
        self._device_type = own.device.type
        with torch.inference_mode(False):  # The call that uses it may have to save it for backward.
            self._whole = with_huge_pages(
                torch.empty(sum(extents), dtype=dtype, device=world.local_device(wire))
            )
            parts = self._whole.split(list(extents))
        sent = as_bytes(parts[world.rank()].copy_(own))
        self.sends = [(peer, sent) for peer in world.link().peers if len(sent)]
        self.receives = [(peer, as_bytes(parts[peer])) for peer in world.link().peers if extents[peer]]

    def result(self) -> Tensor:
        self.wait()
        return moved(self._whole, self._device_type)


class ReduceScatter(_Pending):
    """`term` is this rank's addend of the whole run, and must be left alone until `add_to` has returned."""

    def __init__(self, term: Tensor, extents: Sequence[int], wire: str) -> None:
        super().__init__()
        parts, peers = moved(term, wire).split(list(extents)), world.link().peers
        own = parts[world.rank()]
        self._terms = [*(with_huge_pages(torch.empty_like(own)) for _ in peers), own]
        self.sends = [(peer, as_bytes(parts[peer])) for peer in peers if extents[peer]]
        self.receives = [(peer, as_bytes(inbox)) for peer, inbox in zip(peers, self._terms) if len(own)]

    def add_to(self, target: Tensor, *, overwrite: bool) -> None:
        """Put this rank's part of the sum into `target`. Half precision is rounded only once."""
        self.wait()
        total = self._terms[0].to(torch.promote_types(target.dtype, torch.float32))
        for term in self._terms[1:]:
            total.add_(term)
        total = moved(total, target.device.type)
        target.copy_(total) if overwrite else target.add_(total.to(target.dtype))


def start(name: str, detail: str, batch: Sequence[_Pending], wire: str) -> None:
    """Set the messages of all these off together."""
    sends = [message for each in batch for message in each.sends]
    transfer = transport.Transfer(sends, [message for each in batch for message in each.receives], wire)
    for each in batch:
        each.transfer, each.sends, each.receives = transfer, [], []
    tracing.record_collective(name, detail, sum(len(data) for _, data in sends))

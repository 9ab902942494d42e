"""Summing gradient buckets in place, while the backward pass goes on."""

import math
from collections import defaultdict

import torch

from globalmode import _torch
from globalmode.boxing.device_copies import moved
from globalmode.boxing.executor import box
from globalmode.comm import objects, tracing, transport, world
from globalmode.errors import LayoutError, RankMismatchError
from globalmode.layouts import Layout, balanced
from globalmode.sbp import broadcast, partial_sum, split


class PendingSum:
    """The tensor holds the sum once `wait` returns, and must be left alone until then."""

    def __init__(self, flat: torch.Tensor, doing: str | None = None, for_leader: bool = False) -> None:
        self._flat = self._carried = flat
        self._running = None
        if doing is not None:
            self._carried = moved(flat, transport.carries(flat.device.type, flat.device.type))
            self._running = transport.AllReduce(doing, self._carried, for_leader)

    def wait(self) -> None:
        if self._running is None:
            return
        with _torch.no_torch_function():
            self._running.wait()
            self._running = None
            if self._carried is not self._flat:
                self._flat.copy_(self._carried)


def start_sum(flat: torch.Tensor, layout: Layout, *, for_leader: bool = False) -> PendingSum:
    """Begin to add up a contiguous tensor, in place, over the partial axes of `layout`.

    Only the layout's placement and sbp matter. Every rank of the world calls this, and several sums may be
    under way while other collectives run. A sum over fewer than all ranks is done when this returns.
    If it is `for_leader`, as a plain weight's gradient is under a leader, the other ranks may not get it.
    """
    terms = math.prod(n for n, entry in zip(layout.placement.shape, layout.sbp) if entry == partial_sum)
    with _torch.no_torch_function():
        if not flat.is_contiguous():
            raise LayoutError(f"start_sum() needs a contiguous tensor, not one of strides {flat.stride()}.")
        flat = flat.detach().view(-1)
        if terms == 1:
            return PendingSum(flat)
        if flat.is_complex() and not flat.is_conj():
            flat = torch.view_as_real(flat).view(-1)
        if terms < world.world_size() or flat.dtype not in transport.SUMMABLE or not flat.numel():
            _sum_by_boxing(flat, layout)
            return PendingSum(flat)
        dtype = str(flat.dtype).removeprefix("torch.")
        name, target = ("reduce", "the leader") if for_leader else ("all_reduce", "broadcast")
        detail = f"{dtype}[{flat.numel()}] partial_sum -> {target} on {layout.placement.type} (a bucket)"
        pending = PendingSum(flat, f"{name} of {detail}", for_leader)
        if for_leader:
            sent = flat.nbytes if world.rank() else 0
        else:  # A ring sends every part but one, twice.
            sent = 2 * (flat.numel() - balanced(flat.numel(), terms)[world.rank()]) * flat.element_size()
        tracing.record_collective(name, detail, sent)
        return pending


def _sum_by_boxing(flat: torch.Tensor, layout: Layout) -> None:
    """Treat the tensors of the groups that sum together as the pieces of one long tensor."""
    placement = layout.placement
    sbp = [entry if entry == partial_sum else split(0) for entry in layout.sbp]
    groups = Layout.of(placement, sbp, (len(placement.flat),))
    lengths: dict[int, set[int]] = defaultdict(set)
    for rank, length in enumerate(objects.all_gather_object(flat.numel())):
        if (coordinate := placement.coordinate(rank)) is not None:
            lengths[groups.piece_index(0, coordinate)].add(length)
    for group in lengths.values():
        if len(group) > 1:
            raise RankMismatchError(f"ranks that sum together hold tensors of {sorted(group)} elements.")
    extents = [lengths[index].pop() for index in range(len(lengths))]
    source = Layout.of(placement, sbp, (sum(extents),), {0: extents})
    summed = tuple(broadcast if entry == partial_sum else entry for entry in sbp)
    result = box(flat, source, Layout(placement, summed, source.shape, source.extents))
    if world.rank() in placement:
        flat.copy_(result)

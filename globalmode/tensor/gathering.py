"""Gathering a sharded weight for one use, and starting early on those that will come next.

Nothing is known of modules here. The ranks note the order in which weights are gathered, and expect the same
order again: forward, backward and recomputed passes alike. While one group of weights is in use, the next is
on its way. A wrong guess costs only the bytes.

A weight that was gathered ahead assumes that no rank's slice has changed since. It can change in these ways:

- The engine writes to it, which the storage's version shows on every rank.
- The user writes to a piece from `to_local`. One rank alone may have called that, so where every rank runs
  the program they ask each other at each use. Such a weight is not gathered ahead again.
- An error stops the ranks at different ops. All is forgotten once they have started afresh.

What decides whether there is a round is the same on all ranks. What may differ, such as whether a weight has
been freed or memory is short, is said in the round.
"""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from weakref import ref

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.boxing import background
from globalmode.cache import Cache
from globalmode.comm import agreement, transport, world
from globalmode.errors import GlobalModeError
from globalmode.layouts import Layout
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import TensorSpec, describe, make_spec
from globalmode.tensor.storage import Gathers, GlobalStorage
from globalmode.tensor.view_geometry import locate
from globalmode.tensor.wrapping import owned, wrap, wrap_whole

GROUPS = 48
"""A group has at most this part of the weights' bytes, and two groups may be held at once."""
MOST_GROUP_BYTES = 256 << 20
_MOST_IN_GROUP = 64


def gathered(tensor: GlobalTensor, dtype: torch.dtype | None = None) -> GlobalTensor:
    """A broadcast copy on the tensor's ranks, for reading. With a `dtype`, the slices are cast first."""
    shard, spec = tensor._shard, tensor._shard.spec
    storage, placement, dtype = shard.shared_storage(), spec.layout.placement, dtype or spec.dtype
    is_most = spec.dtype is storage.spec.dtype and 2 * spec.shape.numel() >= storage.spec.shape.numel()
    if is_most and not spec.has_bits and runs_of(storage.spec) and is_for_real(storage.piece):
        storage.refresh()
        memory = _order.take(storage, dtype)
        view = memory.as_strided(spec.shape, spec.stride, shard.full_geometry().offset)
        return wrap_whole(view, placement)  # type: ignore[return-value]
    whole = spec.with_sharding(Sharding(Layout.whole(placement, spec.shape)))
    piece = shard.piece_in(whole.sharding).to(dtype)
    whole = make_spec(whole.sharding, dtype, whole.stride)
    return wrap(owned(piece, whole, None), whole)


def is_for_real(piece: Tensor) -> bool:
    """False while the compiler traces. Its graph gets ordinary boxing."""
    return agreement.is_in_step() and not _torch.is_fake(piece)


@lru_cache(maxsize=4096)
def runs_of(base: TensorSpec) -> tuple[int, ...] | None:
    """Each rank's number of elements, if a stored tensor's memory is one run on each rank of the world."""
    layout = base.layout
    is_everywhere = layout.placement.ndim == 1 and layout.placement.flat == tuple(range(world.world_size()))
    if not (base.sharding.is_stored and is_everywhere and base.shape.numel()) or base.has_bits:
        return None
    flat = locate(base, (base.shape.numel(),), (1,), 0, base.dtype, base.bits)
    return flat.spec.layout.cuts.get(0) if flat.is_direct and flat.spec.sharding.cycles == 1 else None


def as_run(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1])


class _Use(NamedTuple):
    """A weight, by a number that all ranks have given it, and how it is gathered."""

    number: int
    dtype: torch.dtype
    device_type: str
    is_backward: bool


class _Ahead(NamedTuple):
    use: _Use
    version: int
    gather: background.AllGather
    opens_group: bool


class _Order:
    def __init__(self) -> None:
        self._restarts = agreement.restarts()
        self._weights: dict[int, ref[GlobalStorage]] = {}
        self._count = 0
        self._group_bytes: int | None = None
        self._last: tuple[_Use | None, _Use | None] = None, None
        # After two uses, since checkpointing and tied weights use one weight at several places.
        self._next: Cache[tuple[_Use | None, _Use | None], _Use] = Cache()
        self._next.limit = 1 << 15
        self._ahead: list[_Ahead] = []

    def forget(self) -> None:
        self._drop()
        self._restarts, self._last = agreement.restarts(), (None, None)
        self._weights.clear()
        self._next.clear()

    def take(self, storage: GlobalStorage, dtype: torch.dtype) -> Tensor:
        """The whole of the storage's memory."""
        if self._restarts != agreement.restarts():
            self.forget()
        record, version, has_escaped = self._identify(storage, dtype)
        device_type = storage.spec.device.type
        use = _Use(record.number, dtype, device_type, _torch.in_backward()) if record.number else None
        wire = transport.carries(device_type, device_type)
        if use is not None:
            self._learn(use)
        if use is not None and self._ahead:
            first = self._ahead[0]
            if (first.use, first.version) == (use, version):
                is_settled = world.is_led and not (has_escaped or first.opens_group)
                if is_settled or self._meet(storage.spec, has_escaped, None, first.opens_group, wire):
                    return self._ahead.pop(0).gather.result()
            self._drop()
        try:
            own = _gather(storage, dtype, wire)
        except Exception as error:
            agreement.raise_everywhere(error)
        self._meet(storage.spec, has_escaped, own, use is not None, wire)
        return own.result()

    def _identify(self, storage: GlobalStorage, dtype: torch.dtype) -> tuple[Gathers, int, bool]:
        """The weight that the storage counts as, with the version and the `has_escaped` of its values.

        It gets a number when it recurs. What a pass computes from weights is new in the next, and gets none.
        """
        own = self._counted(_record_of(storage))
        if own.number or own.cast_of is None or storage.version or dtype is not storage.spec.dtype:
            return own, storage.version, storage.has_escaped
        source, version, had_escaped = own.cast_of
        return self._counted(source), version, had_escaped or storage.has_escaped

    def _counted(self, record: Gathers) -> Gathers:
        is_forward = not _torch.in_backward()
        if record.restarts != self._restarts:
            record.restarts, record.number = self._restarts if is_forward else -1, 0
        elif is_forward and not record.number:
            self._count = record.number = self._count + 1
            self._weights[record.number], self._group_bytes = record.storage, None
        return record

    def _learn(self, use: _Use) -> None:
        previous = self._last[1]
        if previous is not None and previous.is_backward and not use.is_backward:
            self._last = None, None  # An optimizer's step is likely to lie between the two.
        elif self._next.get(self._last) != use:
            self._next.keep(self._last, use)
        self._last = self._last[1], use

    def _meet(
        self,
        base: TensorSpec,
        has_escaped: bool,
        own: background.AllGather | None,
        looks_ahead: bool,
        wire: str,
    ) -> bool:
        """Start `own`, and perhaps the next group. False if the weight has escaped on any rank."""
        group = self._prepare(base.device.type, wire) if looks_ahead else []
        said, detail = bytes([has_escaped, len(group)]), describe(base.dtype, [base.shape.numel()])
        answers = [said, *agreement.share(world.link(), f"all_gather of {detail}", said).values()]
        if own is not None:
            background.start("all_gather", f"{detail} of a sharded weight", [own], wire)
        if group := group[: min(answer[1] for answer in answers)]:
            background.start("all_gather", "sharded weights, ahead of use", [a.gather for a in group], wire)
            self._ahead += group
        return not any(answer[0] for answer in answers)

    def _prepare(self, device_type: str, wire: str) -> list[_Ahead]:
        """As many of the expected weights as this rank can take. Each rank expects the same ones."""
        last, group = self._last, list[_Ahead]()
        for ahead in self._ahead[1:]:  # The first, if there is one, is in use.
            last = last[1], ahead.use
        if last not in self._next:
            return group
        room = self._room()
        while len(group) < _MOST_IN_GROUP and (use := self._next.get(last)) is not None:
            storage = self._weights[use.number]() if use.number in self._weights else None
            if storage is None or storage.has_escaped or storage.is_watched or not runs_of(storage.spec):
                break
            room -= storage.spec.nbytes
            if room < 0 or use.device_type != device_type:
                break
            try:
                group.append(_Ahead(use, storage.version, _gather(storage, use.dtype, wire), not group))
            except torch.OutOfMemoryError:
                break
            last = last[1], use
        return group

    def _room(self) -> int:
        if self._group_bytes is None:
            living = {number: storage for number, held in self._weights.items() if (storage := held())}
            self._weights = {number: ref(storage) for number, storage in living.items()}
            total = sum(storage.spec.nbytes for storage in living.values())
            self._group_bytes = min(total // GROUPS, MOST_GROUP_BYTES)
        return self._group_bytes

    def _drop(self) -> None:
        while self._ahead:
            with suppress(GlobalModeError):  # The next collective says so again, if there is one.
                self._ahead.pop().gather.wait()


def note_cast(weight: GlobalTensor, cast: GlobalTensor) -> None:
    """Autocast casts a weight's slices anew in each pass. Gathering the cast is to count as gathering it."""
    source = weight._shard.shared_storage()
    if weight._shard.spec is source.spec and cast._shard.spec.stride == source.spec.stride:
        known = _record_of(source), source.version, source.has_escaped
        _record_of(cast._shard.shared_storage()).cast_of = known


def _record_of(storage: GlobalStorage) -> Gathers:
    if storage.gathers is None:
        storage.gathers = Gathers(ref(storage))
    return storage.gathers


def _gather(storage: GlobalStorage, dtype: torch.dtype, wire: str) -> background.AllGather:
    runs = runs_of(storage.spec)
    assert runs is not None
    return background.AllGather(as_run(storage.piece.detach()), runs, dtype, wire)


_order = _Order()


def forget() -> None:
    """For when the ranks change."""
    _order.forget()
    runs_of.cache_clear()

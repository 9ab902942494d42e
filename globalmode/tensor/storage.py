"""The memory that a global tensor shares with its views."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol
from weakref import ref

import torch

from globalmode import _torch
from globalmode.comm import world
from globalmode.layouts import Layout, Placement
from globalmode.tensor import strides
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, everywhere
from globalmode.tensor.spec import TensorSpec, make_spec
from globalmode.tensor.view_geometry import ViewGeometry, locate


class Member(Protocol):
    """A `Shard` that uses a storage. The storage updates it when its own layout changes."""

    piece: torch.Tensor | None
    spec: TensorSpec
    view: ViewGeometry | None
    last_copy: tuple[int, Sharding, torch.Tensor] | None

    @property
    def is_direct(self) -> bool: ...


@dataclass(eq=False)
class KeptCopy:
    """How a storage has been read since its last write. See `kept_copies`."""

    restarts: int
    was_read: bool = False
    whole: torch.Tensor | None = None  # the base's memory
    is_leaders_alone: bool = False  # the followers' `whole` is empty
    is_agreed: bool = False
    table: "ref[KeptCopy] | None" = None  # of the tensor in which these values were looked up

    def count_for_table(self) -> None:
        """The reference is weak, or `x = x[order]` would build a chain. A dead table is never read again."""
        if self.table is not None and (table := self.table()) is not None:
            table.was_read = True


@dataclass(eq=False)
class Gathers:
    """How often a sharded weight has been gathered. See `gathering`."""

    storage: "ref[GlobalStorage]"
    restarts: int = -1  # of the ranks, when it was first gathered
    number: int = 0  # it gets one when it recurs
    cast_of: "tuple[Gathers, int, bool] | None" = None  # with that storage's `version` and `has_escaped` then


class GlobalStorage:
    """The memory behind a base and all its views. `piece` and `spec` are the base's.

    `version` counts writes. It can miss one once `has_escaped`, which means that the user holds the memory
    too.

    `mirror` is a plain tensor that one process would share this memory with, as after `.to()` of a tensor
    that is on that device already. Writes are gathered into it.

    `is_watched` makes every use call `refresh` first. That is needed in two cases. If the piece could not be
    a slice of the mirror, it is copied again whenever the mirror's version has changed. And while a
    gradient's sum is under way, `on_read` finishes that sum.

    `unrounded` is the piece of a half-precision partial sum in float32, with the same strides. All ranks have
    it or none has. It assumes that the piece is unchanged, so a write drops it.

    `outside` is the whole base, for ranks outside the placement to hand out. Writes are gathered into it too.

    `kept` may hold a gathered copy. `is_piece_exposed` says that the user holds this rank's piece, and may
    differ between ranks. Once all know that of any rank, the storage `keeps_no_copy`.
    """

    __slots__ = (
        "__weakref__",
        "being_saved",
        "gathers",
        "has_escaped",
        "is_piece_exposed",
        "is_watched",
        "keeps_no_copy",
        "kept",
        "members",
        "mirror",
        "on_read",
        "outside",
        "piece",
        "prune_at",
        "seen",
        "spec",
        "unrounded",
        "version",
    )

    def __init__(self, piece: torch.Tensor, spec: TensorSpec) -> None:
        self.piece = piece
        self.spec = spec
        self.members: list[ref[Member]] = []
        self.prune_at = 64
        self.version = 0
        self.gathers: Gathers | None = None
        self.has_escaped = self.is_piece_exposed = self.keeps_no_copy = False
        self.kept: KeptCopy | None = None
        self.mirror: torch.Tensor | None = None
        self.is_watched = False
        self.seen: int | None = None
        self.on_read: Callable[[], None] | None = None
        self.unrounded: torch.Tensor | None = None
        self.outside: torch.Tensor | None = None
        self.being_saved: ref[torch.UntypedStorage] | None = None

    @property
    def is_everywhere(self) -> bool:
        return len(self.spec.layout.placement.flat) == world.world_size()

    def watch(self, is_watched: bool) -> None:
        """Have each use of the base and its views call `refresh` first, or no longer."""
        self.is_watched, self.kept = is_watched, None
        for shard in self.shards():
            if is_watched or not shard.is_direct:
                shard.piece = None
            else:
                shard.piece = self.piece if shard.view is None else self.piece_of(shard.view)

    def checked_terms(self) -> torch.Tensor:
        """`unrounded`, after taking over any elements that the user has changed through `to_local()`."""
        assert self.unrounded is not None
        if self.has_escaped:
            is_kept = self.unrounded.to(self.piece.dtype) == self.piece
            self.unrounded.copy_(torch.where(is_kept, self.unrounded, self.piece))
        return self.unrounded

    def share_outside(self) -> None:
        """Give the ranks outside the placement the base's values, in memory that lasts as long as it does."""
        self.refresh()
        whole = self._everywhere()
        if world.rank() in self.spec.layout.placement:
            self.outside = self.piece
        elif self.outside is not None:
            self.outside.copy_(whole)
        elif self.mirror is not None and self.mirror.stride() == self.spec.stride:
            self.outside = self.mirror
        else:
            stride = strides.dense(self.spec.shape, self.spec.stride)
            with torch.inference_mode(False):
                self.outside = whole.new_empty_strided(whole.shape, stride).copy_(whole)

    def add_member(self, shard: Member) -> None:
        self.members.append(ref(shard))
        if len(self.members) > self.prune_at:
            self.members = [member for member in self.members if member() is not None]
            self.prune_at = 2 * len(self.members) + 64

    def piece_of(self, geometry: ViewGeometry) -> torch.Tensor:
        """The piece of a direct view."""
        spec = geometry.spec
        if 0 in spec.piece_shape:
            return _torch.set_bits(
                torch.empty(spec.piece_shape, dtype=spec.dtype, device=spec.device), spec.bits
            )
        return strided_view(self.piece, spec, spec.piece_shape, geometry.piece_stride, geometry.piece_offset)

    def fetch(self, geometry: ViewGeometry) -> torch.Tensor:
        """The whole value of an indirect view, on the ranks of the placement."""
        spec = geometry.spec
        element = self._element(geometry)
        if element is not None:
            one = Sharding(Layout.whole(spec.layout.placement, (1,)))
            value = reshard(self.piece_of(element), element.spec.sharding, one)
            return value.reshape(spec.piece_shape)
        whole = self._gathered()
        if world.rank() not in spec.layout.placement:
            return spec.empty()
        return strided_view(whole, spec, spec.piece_shape, spec.stride, geometry.offset)

    def put(self, geometry: ViewGeometry, value: torch.Tensor) -> None:
        """Write the whole value of an indirect view."""
        spec = geometry.spec
        element = self._element(geometry)
        if element is not None:
            if 0 not in element.spec.piece_shape:
                self.piece_of(element).copy_(value)
            return
        whole = self._gathered()
        if world.rank() in spec.layout.placement:
            strided_view(whole, spec, spec.piece_shape, spec.stride, geometry.offset).copy_(value.clone())
            self.piece.copy_(reshard(whole, self._broadcast().sharding, self.spec.sharding).clone())

    def written(self) -> None:
        self.version += 1
        self.unrounded = self.kept = None
        if self.mirror is not None:
            self.mirror.copy_(self._everywhere().clone())
            self.seen = _torch.version(self.mirror)
        if self.outside is not None:
            self.share_outside()

    def refresh(self) -> None:
        if self.on_read is not None:
            self.on_read()
        if not self.is_watched or self.mirror is None:
            return
        version = _torch.version(self.mirror)
        if version is None or version != self.seen:
            whole = everywhere(self.spec.device.type, self.spec.layout.shape)
            self.piece.copy_(reshard(self.mirror, whole, self.spec.sharding))
            self.seen = version

    def make_broadcast(self) -> None:
        """Give the base and every view the whole value."""
        if self.spec.layout.is_broadcast:
            return
        self.refresh()
        spec = self._broadcast()
        if self.mirror is not None and self.mirror.stride() == spec.stride:
            self.piece = self.mirror if world.rank() in spec.layout.placement else self.piece
            self.mirror, self.is_watched = None if self.is_everywhere else self.mirror, False
        else:
            self.piece = self._gathered()
        self._become(spec)

    def relocate(self, placement: Placement) -> None:
        """Be broadcast on other ranks, as when followers come or go. This rank must hold the whole value."""
        if self.outside is not None:
            self.piece, self.outside = self.outside, None
        old = self.spec
        whole = Sharding(Layout.whole(placement.with_type(old.device.type), old.shape))
        self._become(make_spec(whole, old.dtype, old.stride, bits=old.bits))

    def _become(self, spec: TensorSpec) -> None:
        self.spec, self.unrounded = spec, None
        for shard in self.shards():
            shard.last_copy, old = None, shard.spec
            if shard.view is not None:
                offset = shard.view.offset
                shard.view = locate(spec, old.layout.shape, old.stride, offset, old.dtype, old.bits)
            shard.spec = spec if shard.view is None else shard.view.spec
        self.watch(self.is_watched)

    def _broadcast(self) -> TensorSpec:
        layout = self.spec.layout
        return self.spec.with_sharding(Sharding(Layout.whole(layout.placement, layout.shape)))

    def _gathered(self) -> torch.Tensor:
        spec = self._broadcast()
        with torch.inference_mode(self.piece.is_inference()):
            terms = self.piece if self.unrounded is None else self.checked_terms()
            return spec.conform(reshard(terms, self.spec.sharding, spec.sharding).to(spec.dtype))

    def _everywhere(self) -> torch.Tensor:
        return reshard(
            self.piece, self.spec.sharding, everywhere(self.spec.device.type, self.spec.layout.shape)
        )

    def shards(self) -> Iterator[Member]:
        return (shard for member in self.members if (shard := member()) is not None)

    def _element(self, geometry: ViewGeometry) -> ViewGeometry | None:
        """A 0-d view as a direct view of one element, so that using it does not gather the base."""
        spec = geometry.spec
        if spec.shape or self.spec.layout.is_partial:
            return None
        element = locate(self.spec, (1,), (1,), geometry.offset, spec.dtype, spec.bits)
        return element if element.is_direct else None


def strided_view(
    memory: torch.Tensor, spec: TensorSpec, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> torch.Tensor:
    """A view of `memory` with the spec's dtype, `offset` elements from its start."""
    if memory.dtype is spec.dtype:
        view = memory.as_strided(shape, stride, memory.storage_offset() + offset)
        return _torch.set_bits(view, spec.bits) if spec.has_bits or spec.dtype.is_complex else view
    start = memory.storage_offset() * memory.dtype.itemsize // spec.dtype.itemsize
    view = memory.new_empty(0, dtype=spec.dtype).set_(memory.untyped_storage(), start + offset, shape, stride)
    return _torch.set_bits(view, spec.bits)

"""What one rank holds of a global tensor."""

import copy
from typing import Any
from weakref import ref

import torch
from torch import is_inference_mode_enabled

from globalmode.comm import world
from globalmode.comm.agreement import stamp
from globalmode.layouts import Layout
from globalmode.tensor import kept_copies, strides
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, all_ranks, everywhere
from globalmode.tensor.spec import NO_BITS, TensorSpec
from globalmode.tensor.storage import GlobalStorage, strided_view
from globalmode.tensor.view_geometry import ViewGeometry, locate


class Shard:
    """A global tensor's spec, this rank's piece, and where that piece lies in the storage.

    A base owns dense memory and has no `view`; it gets a `storage` when something first shares that memory.
    `piece` is None where the values must be fetched or refreshed before use: call `read`.
    `stamp` tells the agreement check which tensor this is, among those with the same spec.
    """

    __slots__ = ("__weakref__", "is_inference", "last_copy", "piece", "spec", "stamp", "storage", "view")

    def __init__(
        self,
        piece: torch.Tensor | None,
        spec: TensorSpec,
        view: ViewGeometry | None = None,
        storage: GlobalStorage | None = None,
    ) -> None:
        self.piece = piece
        self.spec = spec
        self.view = view
        self.storage = storage
        self.last_copy: tuple[int, Sharding, torch.Tensor] | None = None
        self.is_inference = is_inference_mode_enabled()
        self.stamp = stamp()

    @property
    def is_direct(self) -> bool:
        return self.view is None or self.view.is_direct

    def shared_storage(self) -> GlobalStorage:
        if self.storage is None:
            assert self.piece is not None
            self.storage = GlobalStorage(self.piece, self.spec)
            self.storage.members.append(ref(self))
        return self.storage

    def full_geometry(self) -> ViewGeometry:
        """Where this tensor lies in its base. A base lies in itself."""
        spec = self.spec
        return self.view or locate(spec, spec.layout.shape, spec.stride, 0, spec.dtype, spec.bits)

    def new_view(self, geometry: ViewGeometry) -> "Shard":
        storage = self.storage or self.shared_storage()
        shard = Shard(
            storage.piece_of(geometry) if geometry.is_direct and not storage.is_watched else None,
            geometry.spec,
            geometry,
            storage,
        )
        storage.add_member(shard)
        return shard

    def read(self) -> torch.Tensor:
        """This rank's piece. For an indirect view that is a collective."""
        if self.piece is not None:
            return self.piece
        storage = self.shared_storage()
        storage.refresh()
        if self.view is None:
            return storage.piece
        return storage.piece_of(self.view) if self.view.is_direct else self.piece_in(self.spec.sharding)

    def piece_in(self, target: Sharding) -> torch.Tensor:
        """This rank's piece in another sharding, not to be written to."""
        if self.is_direct and not self.spec.lopsided:
            return self.boxed(self.read(), target)
        # These views are copied for each consumer, so the last copy is kept until the memory is written.
        storage = self.shared_storage()
        storage.refresh()
        if (
            self.last_copy is not None
            and self.last_copy[:2] == (storage.version, target)
            and not storage.has_escaped
        ):
            return self.last_copy[2]
        if self.view is None or self.view.is_direct:
            piece = self.boxed(self.read(), target)
        elif target == self.spec.sharding:
            kept = self._from_kept_copy(target)
            piece = storage.fetch(self.view) if kept is None else kept
        else:
            return self.boxed(self.read(), target)
        if not storage.spec.sharding.is_stored:  # Autograd holds a weight's views until the backward pass.
            self.last_copy = (storage.version, target, piece)
        return piece

    def whole(self) -> torch.Tensor:
        """The whole value, on every rank of the world, not to be written to."""
        layout = self.spec.layout
        return self.boxed(self.read(), everywhere(layout.placement.type, layout.shape))

    def boxed(self, piece: torch.Tensor, target: Sharding) -> torch.Tensor:
        """The result of `read`, in another sharding. A half-precision sum is rounded only once it is done."""
        source = self.spec.sharding
        if target == source:
            return piece
        is_small = kept_copies.is_small(self.spec if self.storage is None else self.storage.spec)
        if is_small and kept_copies.must_send(source, target):
            kept = self._from_kept_copy(target)
            if kept is not None:
                return kept
        terms = self.unrounded()
        return (
            reshard(piece, source, target)
            if terms is None
            else reshard(terms, source, target).to(piece.dtype)
        )

    def _from_kept_copy(self, target: Sharding) -> torch.Tensor | None:
        offset = 0 if self.view is None else self.view.offset
        return kept_copies.read(self.shared_storage(), self.spec, offset, target)

    def unrounded(self) -> torch.Tensor | None:
        """This rank's term of a half-precision partial sum in float32, if the op that made it gave one."""
        storage = self.storage
        if storage is None or storage.unrounded is None or not self.is_direct or self.spec.bits != NO_BITS:
            return None
        terms, geometry = storage.checked_terms(), self.view
        if geometry is None:
            return terms
        if 0 in self.spec.piece_shape:
            return terms.new_empty(self.spec.piece_shape)
        offset = terms.storage_offset() + geometry.piece_offset
        return terms.as_strided(self.spec.piece_shape, geometry.piece_stride, offset)

    def written(self) -> None:
        """To be called after writing into `read()` of a direct shard."""
        if self.storage is not None:
            self.storage.written()

    def assign(self, piece: torch.Tensor, source: Sharding) -> None:
        """Overwrite the values with those of a piece in any sharding."""
        piece = reshard(piece, source, self.spec.sharding)
        if self.view is not None and not self.view.is_direct:
            self.shared_storage().put(self.view, piece)
        elif piece.numel():
            self.read().copy_(piece)
        self.written()

    def expose(self) -> torch.Tensor:
        """The whole value as memory whose changes reach the tensor, which becomes broadcast for that."""
        storage = self.shared_storage()
        storage.make_broadcast()
        storage.has_escaped = True
        if not storage.is_everywhere:
            storage.share_outside()
        if world.rank() in self.spec.layout.placement:
            return self.read()
        assert storage.outside is not None
        return self._within(storage.outside)

    def saved(self) -> torch.Tensor:
        """The whole value as a plain tensor, which shares a storage with its views as in one process.

        Only this view's elements are gathered. The storage is reused for as long as a saver holds it. That of
        a sharded weight is on the host, since a saver holds all weights at once, and followers get none.
        """
        storage = self.shared_storage()
        base = storage.spec
        if base.layout.is_broadcast and storage.is_everywhere:
            return self.read().detach()
        if base.sharding.is_stored and world.is_led:
            whole = self.piece_in(Sharding(Layout.whole(all_ranks(base.device.type, 1), self.spec.shape)))
            if world.rank():
                return whole
        else:
            whole = self.whole()
        with torch.inference_mode(False):
            memory = torch.empty(
                0, dtype=base.dtype, device="cpu" if base.sharding.is_stored else base.device
            )
            saved = None if storage.being_saved is None else storage.being_saved()
            if saved is None:
                saved = memory.new_zeros(strides.span(base.shape, base.stride)).untyped_storage()
                storage.being_saved = ref(saved)
            view = self._within(memory.set_(saved))
            once = tuple(
                slice(None) if stride else slice(1) for stride in view.stride()
            )  # it may be expanded
            view[once].copy_(whole[once])
            return view.detach()

    def copied(self, memo: dict[Any, Any]) -> "Shard":
        """For `copy.deepcopy`: shards of one storage are copied into one storage."""
        storage = self.shared_storage()
        storage.refresh()
        if storage not in memo:
            base = memo[storage] = Shard(copy.deepcopy(storage.piece.detach(), memo), storage.spec)
            twin = base.shared_storage()
            twin.has_escaped, twin.is_piece_exposed = storage.has_escaped, storage.is_piece_exposed
            twin.keeps_no_copy = storage.keeps_no_copy
            twin.mirror, twin.unrounded = copy.deepcopy((storage.mirror, storage.unrounded), memo)
            twin.watch(storage.is_watched)
        shard: Shard = memo[storage] if self.view is None else memo[storage].new_view(self.view)
        shard.stamp = self.stamp
        return shard

    def _within(self, base: torch.Tensor) -> torch.Tensor:
        """This view of a tensor that holds the whole base."""
        spec = self.spec
        return strided_view(base, spec, spec.layout.shape, spec.stride, self.full_geometry().offset)

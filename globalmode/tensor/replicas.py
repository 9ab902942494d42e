"""What a leader and its followers need of a global tensor's inside, to keep their pieces of it in step."""

import gc
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from globalmode.comm import world
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.shard import Shard
from globalmode.tensor.sharding import all_ranks
from globalmode.tensor.spec import TensorSpec
from globalmode.tensor.view_geometry import locate
from globalmode.tensor.wrapping import wrap_shard

identity_of: Callable[[GlobalTensor], object] = attrgetter("_shard")
"""What the tensor is to the engine. Several Python objects may have one identity, and one several in turn."""

storage_of: Callable[[GlobalTensor], object] = attrgetter("_shard.storage")
"""`metadata.storage_key`, or None if nothing has needed one yet."""


def with_identity(identity: Any) -> GlobalTensor:
    if identity.is_inference == torch.is_inference_mode_enabled():
        return wrap_shard(identity)
    with torch.inference_mode(identity.is_inference):
        return wrap_shard(identity)


def is_at_hand(tensor: GlobalTensor) -> bool:
    """Whether every rank can read the whole value by itself."""
    layout = tensor.global_layout
    is_everywhere = len(layout.placement.flat) == world.world_size()
    return layout.is_broadcast and is_everywhere and tensor._shard.piece is not None


def exposed_memory(tensor: GlobalTensor) -> tuple[Tensor, int] | None:
    """The whole base, if the user can write to it past the engine, and the count of the engine's writes."""
    storage = tensor._shard.storage
    if storage is None or not storage.has_escaped:
        return None
    if storage.mirror is not None or storage.outside is not None:
        return storage.outside if storage.mirror is None else storage.mirror, storage.version  # type: ignore[return-value]
    is_whole = storage.spec.layout.is_broadcast and world.rank() in storage.spec.layout.placement
    return (storage.piece, storage.version) if is_whole else None


def overwrite_exposed(tensor: GlobalTensor, whole: Tensor) -> None:
    """Do what the user has done to the leader's `exposed_memory`."""
    storage = tensor._shard.shared_storage()
    layout = storage.spec.layout
    is_whole = layout.is_broadcast and world.rank() in layout.placement
    for target in storage.mirror, storage.outside, storage.piece if is_whole else None:
        if target is not None:
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            with torch.inference_mode(target.is_inference()):
                target.data[once].copy_(whole[once])
    note_exposed_write(tensor)


def note_exposed_write(tensor: GlobalTensor) -> None:
    """Have what was copied from the `exposed_memory` copied again."""
    tensor._shard.shared_storage().seen = None


def oldest_sharer(tensor: GlobalTensor) -> object:
    """The identity of the oldest living tensor with this one's memory."""
    storage = tensor._shard.storage
    return tensor._shard if storage is None else next(storage.shards())


def living_tensors() -> list[list[GlobalTensor]]:
    """One tensor for every identity in this process, grouped by the memory that they share."""
    groups: dict[object, list[GlobalTensor]] = {}
    for shard in [each for each in gc.get_objects() if type(each) is Shard]:
        groups.setdefault(shard.shared_storage(), []).append(with_identity(shard))
    return list(groups.values())


def relocate(tensor: GlobalTensor, ranks: int) -> None:
    """Make a tensor that this rank holds whole, with its views, broadcast on the first `ranks` ranks."""
    tensor._shard.shared_storage().relocate(all_ranks("cpu", ranks))


def outline(group: list[GlobalTensor]) -> tuple[Tensor, TensorSpec, list[tuple[TensorSpec, int]]]:
    """The arguments from which `rebuild` makes broadcast tensors that share their memory."""
    storage = group[0]._shard.shared_storage()
    storage.refresh()
    geometries = [tensor._shard.full_geometry() for tensor in group]
    return storage.piece, storage.spec, [(each.spec, each.offset) for each in geometries]


def rebuild(whole: Tensor, base: TensorSpec, views: Iterable[tuple[TensorSpec, int]]) -> list[GlobalTensor]:
    owner = Shard(whole, base)
    geometries = (locate(base, s.layout.shape, s.stride, offset, s.dtype, s.bits) for s, offset in views)
    return [wrap_shard(owner.new_view(geometry)) for geometry in geometries]

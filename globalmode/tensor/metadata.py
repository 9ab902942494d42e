"""Questions about a global tensor that never communicate. All ranks get matching answers."""

from collections.abc import Callable
from operator import attrgetter
from typing import TypeGuard
from weakref import ref

from torch import Tensor

from globalmode import _torch
from globalmode._torch import storages
from globalmode.tensor.global_tensor import GLOBAL_CLASSES, GlobalTensor
from globalmode.tensor.spec import TensorSpec
from globalmode.tensor.view_geometry import ViewGeometry

spec_of: Callable[[GlobalTensor], TensorSpec] = attrgetter("_shard.spec")

stamp_of: Callable[[GlobalTensor], int] = attrgetter("_shard.stamp")
"""A number by which the agreement check tells the tensor from others with the same spec."""

view_of: Callable[[GlobalTensor], ViewGeometry | None] = attrgetter("_shard.view")
"""Where a view lies in its base; None for a base."""

is_direct: Callable[[GlobalTensor], bool] = attrgetter("_shard.is_direct")
"""Whether the tensor's piece lies in its base's piece. Otherwise using it communicates."""


def is_stored(tensor: Tensor | None) -> TypeGuard[GlobalTensor]:
    """Whether it is a sharded weight, or comes from one alone."""
    return isinstance(tensor, GlobalTensor) and tensor._shard.spec.sharding.is_stored


def geometry_of(tensor: GlobalTensor) -> ViewGeometry:
    """Where the tensor lies in its base. A base lies in itself."""
    return tensor._shard.full_geometry()


def base_spec_of(tensor: GlobalTensor) -> TensorSpec:
    shard = tensor._shard
    return shard.spec if shard.storage is None else shard.storage.spec


def storage_key(tensor: GlobalTensor) -> object:
    """An opaque object that a tensor and its views have in common."""
    return tensor._shard.shared_storage()


def write_state(tensor: GlobalTensor) -> object:
    """A value that changes with each write, or None if this rank's user can write to the memory unseen."""
    storage = tensor._shard.shared_storage()
    return None if storage.has_escaped else (ref(tensor._shard), storage.version, _torch.version(tensor))


def shares_storage(one: GlobalTensor, other: GlobalTensor) -> bool:
    first, second = one._shard, other._shard
    return first is second or (first.storage is not None and first.storage is second.storage)


def memory_id(tensor: Tensor) -> int:
    """A number that plain and global tensors have in common if they may share memory on any rank."""
    if not isinstance(tensor, GlobalTensor):
        return id(tensor.untyped_storage())
    storage = tensor._shard.shared_storage()
    if storage.mirror is not None:
        return memory_id(storage.mirror)
    return (
        memory_id(storage.piece) if storage.spec.layout.is_broadcast and storage.has_escaped else id(storage)
    )


def count_users(tensor: Tensor) -> int:
    """How many tensors use a plain or global tensor's memory. Ranks may give different answers."""
    if not isinstance(tensor, GlobalTensor):
        return storages.count_tensors(tensor)
    storage = tensor._shard.shared_storage()
    shards = list(storage.shards())
    own = {id(piece) for piece in (storage.piece, *(shard.piece for shard in shards)) if piece is not None}
    return len(shards) + (storages.count_tensors(storage.piece) - len(own) if storage.has_escaped else 0)


def is_in_shared_memory(tensor: GlobalTensor) -> bool:
    return bool(tensor._shard.shared_storage().piece.is_shared())


def move_to_shared_memory(tensor: GlobalTensor) -> None:
    """`share_memory_` for this rank's piece. The layout stays."""
    storage = tensor._shard.shared_storage()
    storage.piece.share_memory_()
    storage.is_piece_exposed = True  # to other processes


def is_foreign(tensor: Tensor) -> bool:
    """Whether the tensor is of another library's subclass that overrides ops. `Parameter` does not."""
    kind = type(tensor)
    if kind is Tensor or kind in GLOBAL_CLASSES:
        return False
    return _torch.has_own_function(kind) or _torch.has_own_dispatch(tensor)

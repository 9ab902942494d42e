"""Reading and writing a global tensor's values. Any of these may communicate, so all ranks must call them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, everywhere
from globalmode.tensor.spec import TensorSpec
from globalmode.tensor.wrapping import owned


def piece_of(tensor: GlobalTensor) -> Tensor:
    """This rank's piece. Write to it only if the tensor `is_direct`, and then call `mark_written`."""
    shard = tensor._shard
    return shard.read() if shard.piece is None else shard.piece


def piece_in(tensor: Tensor, sharding: Sharding) -> Tensor:
    """This rank's piece of a plain or global tensor in some sharding, not to be written to."""
    if isinstance(tensor, GlobalTensor):
        return tensor._shard.piece_in(sharding)
    return reshard(tensor.detach(), everywhere(tensor.device.type, tuple(tensor.shape)), sharding)


def copy_in(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """This rank's piece of a plain or global tensor as `spec` lays it out, in memory of its own."""
    if not isinstance(tensor, GlobalTensor):
        return owned(piece_in(tensor, spec.sharding), spec, tensor)
    held = piece_of(tensor)
    return owned(tensor._shard.boxed(held, spec.sharding), spec, held)


def whole_of(tensor: Tensor) -> Tensor:
    """The whole value of a plain or global tensor, on every rank of the world, not to be written to."""
    return tensor._shard.whole() if isinstance(tensor, GlobalTensor) else tensor


def base_piece_of(tensor: GlobalTensor) -> Tensor:
    return tensor._shard.shared_storage().piece


def write(tensor: GlobalTensor, piece: Tensor, sharding: Sharding) -> None:
    """Overwrite the values with those of a piece in any sharding."""
    tensor._shard.assign(piece, sharding)


def mark_written(tensor: GlobalTensor) -> None:
    """Pass a write into `piece_of(tensor)` on to the copies that stand for the same memory."""
    tensor._shard.written()


def mark_escaped(tensor: GlobalTensor) -> None:
    """The user holds this tensor's memory too, and can write to it unseen."""
    tensor._shard.shared_storage().has_escaped = True


def expose_piece(tensor: GlobalTensor) -> Tensor:
    """This rank's piece, for the user to keep and to write to."""
    shard = tensor._shard
    storage = shard.shared_storage()
    storage.has_escaped = storage.is_piece_exposed = True
    return reshard(shard.read(), shard.spec.sharding, Sharding(shard.spec.layout))


def expose_whole(tensor: GlobalTensor) -> Tensor:
    """The whole value as memory whose changes reach the tensor, which becomes broadcast for that."""
    return tensor._shard.expose()


def whole_for_saving(tensor: GlobalTensor) -> Tensor:
    """The whole value as a plain tensor, which shares a storage with its views as in one process."""
    return tensor._shard.saved()


def can_watch(tensor: GlobalTensor) -> bool:
    """Whether `before_use` can be applied."""
    return tensor._shard.is_direct and not tensor._shard.shared_storage().is_watched


@contextmanager
def before_use(tensor: GlobalTensor, callback: Callable[[], None]) -> Iterator[None]:
    """While this lasts, call back before the values of the tensor, or of a view of it, are used."""
    storage = tensor._shard.shared_storage()
    storage.on_read = callback
    storage.watch(True)
    try:
        yield
    finally:
        storage.on_read = None
        storage.watch(False)

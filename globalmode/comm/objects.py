"""Small control messages among all ranks. They are checked for agreement, and left out of `trace()`."""

import pickle
from typing import Any, TypeVar

from globalmode.comm import agreement, startup, world
from globalmode.errors import PlacementError

T = TypeVar("T")


def barrier() -> None:
    """Return once every rank has come here."""
    _share("a barrier", None)


def broadcast_object(value: T, source: int = 0) -> T:
    """The picklable `value` of rank `source`, on every rank."""
    if not 0 <= source < world.world_size():
        raise PlacementError(f"rank {source} does not exist: the world size is {world.world_size()}.")
    is_source = world.rank() == source
    shared = _share(f"a message from rank {source}", pickle.dumps(value) if is_source else None)
    return value if is_source else pickle.loads(shared[source])


def all_gather_object(value: Any) -> list[Any]:
    """Every rank's picklable `value`, in the order of the ranks."""
    if world.world_size() == 1:
        return [value]
    shared = _share("an exchange of messages", pickle.dumps(value))
    return [pickle.loads(shared[rank]) if rank in shared else value for rank in range(world.world_size())]


def _share(what: str, data: bytes | None) -> dict[int, bytes]:
    """Send `data` to every peer, and return what the peers sent."""
    if world.world_size() == 1:
        return {}
    return agreement.share(startup.link(), what, data)

"""Knowing a placed module's weights, also through their views, so that they stay where they are."""

from typing import Any
from weakref import WeakSet

from torch import nn

from globalmode.comm import world
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import base_spec_of, storage_key

_memories: WeakSet[Any] = WeakSet()


def is_on_some_ranks(tensor: GlobalTensor) -> bool:
    return len(tensor.placement.flat) < world.world_size()


def saves_memory(tensor: GlobalTensor) -> bool:
    """Whether it is placed or sharded so that not every rank has to hold it."""
    return is_on_some_ranks(tensor) or base_spec_of(tensor).sharding.is_stored


def mark(tensor: GlobalTensor) -> None:
    """Call this for a parameter or buffer whenever it gets new memory."""
    if is_on_some_ranks(tensor):
        _memories.add(storage_key(tensor))


def is_weight(tensor: GlobalTensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (bool(_memories) and storage_key(tensor) in _memories)

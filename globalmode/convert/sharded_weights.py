"""`shard_weights`: choosing the weights of which each rank is to store a slice, and cutting them."""

import warnings
from collections import Counter
from typing import TypeVar

from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import swapping
from globalmode.comm import startup, world
from globalmode.comm.source_lines import caller
from globalmode.convert import aliases
from globalmode.convert.contents import Item, collect
from globalmode.convert.survey import Target
from globalmode.convert.whole_values import convert
from globalmode.dispatch import GlobalTensor, reused_weights
from globalmode.engine import commands
from globalmode.layouts import naming
from globalmode.tensor.metadata import count_users, memory_id
from globalmode.tensor.spec import can_be_global

T = TypeVar("T")

SMALL = 1024
"""A weight with less than this part of the largest one's bytes stays whole: gathering would cost more."""


def shard_weights(model: T) -> T:
    """Have each rank store a slice of the weights of a module or a diffusers pipeline. Returns it.

    Parameters stay the same objects, with their shapes, values, ties and hooks. Each is gathered when it is
    used, and its gradient and optimizer state are sliced as it is. Call this before `.to(device)`, and no
    device ever holds the whole model. The values are those of the first rank.
    """
    with naming("shard_weights"), _torch.unseen():
        is_holder = isinstance(model, nn.Module | list | tuple | dict) or hasattr(model, "components")
        items, modules = collect(model) if is_holder else ([], {})
        if not modules:
            raise TypeError(
                f"shard_weights() found no module in a value of type {type(model).__name__}. Pass an "
                "nn.Module, a diffusers pipeline, or a list or a dict of those. Of a transformers pipeline, "
                "pass pipe.model."
            )
        startup.start()
        shard(items, modules)
    return model


def shard(items: list[Item], modules: dict[str, nn.Module], *, spares_held: bool = False) -> None:
    """With `spares_held`, a weight stays whole if a tensor outside the modules shares its memory."""
    if world.world_size() == 1 or world.in_worker():
        return
    leaves = [item for item in items if item.is_modules_leaf and item.kind in ("plain", "global")]
    weights = [item for item in leaves if isinstance(item.tensor, nn.Parameter)]
    largest = max((item.tensor.nbytes for item in weights), default=0)
    chosen = {id(item) for item in weights if item.tensor.nbytes * SMALL >= largest and _can_cut(item.tensor)}
    if not chosen:
        return
    if spares_held:
        chosen -= _held_elsewhere(leaves, chosen)
    for group in aliases.find(dict(enumerate(item.tensor for item in leaves))):
        members = {id(leaves[position]) for position in group.views}
        is_cut = group.is_member and not members.isdisjoint(chosen)
        chosen = chosen | members if is_cut else chosen - members
    if chosen:
        reused_weights.is_needed = True
        convert(
            [item for item in leaves if id(item) in chosen], modules, Target(None, None, False, None, True)
        )


def _can_cut(weight: Tensor) -> bool:
    """Other processes may be using a weight in shared memory, and a subclass may run its own ops."""
    if weight.is_cpu and weight.is_shared():
        return False
    if isinstance(weight, GlobalTensor):
        return weight.global_layout.is_broadcast and 1 < len(weight.placement.flat) <= weight.numel()
    return weight.numel() >= world.world_size() and not swapping.has_own_function(type(weight))


def _has_shared_gradient(weight: Tensor) -> bool:
    """As when it is a slice of the user's flat buffer. One of our buckets does not count."""
    grad = weight.grad
    if grad is None or not can_be_global(grad) or count_users(grad) == 1:
        return False
    return isinstance(grad, GlobalTensor) or not commands.is_in_bucket(grad)


def _held_elsewhere(leaves: list[Item], chosen: set[int]) -> set[int]:
    """Such a tensor, as from an earlier `state_dict()`, would no longer follow the weight."""
    known = Counter(memory_id(item.tensor) for item in leaves)
    own = [
        item.names[0]
        for item in leaves
        if id(item) in chosen
        and (count_users(item.tensor) > known[memory_id(item.tensor)] or _has_shared_gradient(item.tensor))
    ]
    names = {name for found in commands.exchange(own) for name in found}
    if names:
        warnings.warn_explicit(
            f"--shard-weights leaves {min(names).removeprefix('value.')}"
            f"{f' and {len(names) - 1} more' * (len(names) > 1)} whole, since another tensor shares the "
            "memory of the weight or its gradient, as one from an earlier state_dict() does. "
            "Delete or clone that tensor first.",
            UserWarning,
            *caller(),
        )
    return {id(item) for item in leaves if item.names[0] in names}

"""`sbp.auto`: whole tensors are split between samples when they reach heavy work.

Going from broadcast to split sends nothing, so the batch is found however it came into the program.
Only the operand that carries the samples is split here; the op's rule then slices the others to match.
Heavy work runs on the ranks of its weights if they are placed, and otherwise on the block's.
"""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import operands
from globalmode.comm import world
from globalmode.dispatch import GlobalTensor, flops, redistribute, stages
from globalmode.dispatch.torch_function import call
from globalmode.engine import commands
from globalmode.function_traits import TRAITS, traits_of
from globalmode.layouts import Layout, Placement, balanced
from globalmode.layouts.spreading import Way
from globalmode.mode import split_attention, within_samples
from globalmode.mode.batches import (
    HEAVY,
    are_ordinary,
    batch_of,
    find_batch,
    is_weight,
    note_reshape,
    samples_in,
)
from globalmode.mode.block import Block, thread
from globalmode.mode.within_samples import HeavyCall
from globalmode.sbp import split
from globalmode.tensor.metadata import is_foreign, is_stored
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import can_be_global


def is_whole(tensor: GlobalTensor) -> bool:
    """Whether heavy work gets all of it on each rank."""
    return tensor.global_layout.is_broadcast or is_stored(tensor)


_NAMES: dict[Any, tuple[str, ...]] = {F.scaled_dot_product_attention: ("query", "key", "value")}
"""Those of the first arguments, where they are not a layer's."""
_WITHOUT_WEIGHTS = [F.scaled_dot_product_attention, *flops.PRODUCTS, *flops.ADDED_PRODUCTS]


def _reshape(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else None
    if isinstance(source, GlobalTensor):
        result = call(func, args, kwargs)
        if not is_whole(source):
            return result
    else:
        result = func(*args, **kwargs)
    if source is None or _torch.is_jit_tracing():
        return result
    note_reshape(source, result)
    return result


def _heavy(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _is_shared_out(block, args) and not _cuts_samples(block, func, args):
        return call(func, args, kwargs)
    if sent := send_inputs(block, func, args, kwargs):
        args, kwargs = stages.with_copies(args, kwargs, sent)
    if found := _attention_way(block, func, args, kwargs):
        found[0].report(found[1])
        return split_attention.run(*found, _borrowed, partial(_attend, block), *args, **kwargs)
    if split := [(whole, result) for whole, _, result in split_batch(block, func, args, kwargs)]:
        return call(func, *stages.with_copies(args, kwargs, split))
    return _counted(block, func, args, kwargs)


def _attend(block: Block, *args: Any, **kwargs: Any) -> Any:
    return _counted(block, F.scaled_dot_product_attention, args, kwargs)


def _is_shared_out(block: Block, args: Any) -> bool:
    """Whether the input is split already, on ranks that the block leaves it on."""
    if not args or not isinstance(args[0], GlobalTensor) or not (layout := args[0].global_layout).cuts:
        return False
    if is_stored(args[0]):
        return False
    return not block.moves or layout.placement.flat == block.placement.flat  # type: ignore[union-attr]


def _may_choose(block: Block, func: Any) -> bool:
    is_traced = _torch.call_context() is _torch.TRANSFORMED or _torch.is_recording()
    return block.splits and func in HEAVY and world.world_size() > 1 and not is_traced


def send_inputs(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> stages.Copies:
    """Bring heavy work to the ranks of its placed weights, or else to the block's. Each gets its rows."""
    tensors = operands(args, kwargs)
    spread = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    if all(tensor.placement == block.placement for tensor in spread) or _is_shared_out(block, args):
        return []
    if not _may_choose(block, func):
        return []
    with _torch.no_torch_function():
        fixed = stages.fixed_home(TRAITS.get(func) or traits_of(func), args, kwargs)
        home = fixed or _home_in(block, tensors, spread)
        if all(tensor.placement.same_ranks(home) for tensor in spread):
            return []
        rows = {
            id(tensor): between_samples(home, home.type, tuple(tensor.shape), dim, samples)
            for tensor, dim, samples in find_batch(func, args, kwargs)
            if isinstance(tensor, GlobalTensor) and tensor.global_layout.is_broadcast
        }
        return stages.send(spread, home, rows, to_its_device=fixed is not None)


def _home_in(block: Block, tensors: list[Tensor], spread: list[GlobalTensor]) -> Placement:
    """The ranks for heavy work that has no placed weights.

    Work without any weights, such as attention, may belong to a module that is placed on some of the block's
    ranks, and so it stays on those.
    """
    assert block.placement is not None
    own = spread[0].placement if len(spread) == 1 else stages.cheapest_home(spread)
    ranks, allowed = set(own.flat), set(block.placement.flat)
    has_weights = any(is_weight(t) for t in tensors if not isinstance(t, GlobalTensor))
    return own if ranks == allowed or (ranks < allowed and not has_weights) else block.placement


def split_batch(
    block: Block, func: Any, args: Any, kwargs: dict[str, Any]
) -> list[tuple[Tensor, int | None, GlobalTensor]]:
    """Split heavy work unless it is split already. Gives each operand, its samples, and what replaces it."""
    if (parts := _split_parts(block, func, args, kwargs)) is not None:
        return parts
    tensors = operands(args, kwargs)
    spread = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    if not all(map(is_whole, spread)) or not _may_choose(block, func):
        return []
    home = spread[0].placement if spread else block.placement
    assert home is not None
    with _torch.no_torch_function():
        if len(home.flat) > 1 and (found := find_batch(func, args, kwargs)):
            is_alone = (
                len(found) == 1 and all(t is found[0][0] for t in spread) and not _has_gradients(tensors)
            )
            is_alone &= block.within_samples is not False
            return [
                (t, n, _borrowed(t, _by_samples(home, t, dim, n, is_alone=is_alone))) for t, dim, n in found
            ]
        if spread or len(home.flat) == world.world_size() or not are_ordinary(tensors):
            return []
        # There is nothing to split, but one global operand keeps the work off the ranks outside the block.
        first = [t for t in tensors if not is_weight(t)][:1] or tensors[:1]
        return [
            (t, None, _borrowed(t, Sharding(Layout.whole(home.with_type(t.device.type), t.shape))))
            for t in first
        ]


def _cuts_samples(block: Block, func: Any, args: Any) -> bool:
    """A quick look at whether the call's samples might have to be cut."""
    if block.within_samples is False or len(args) <= (at := int(func in flops.ADDED_PRODUCTS)):
        return False
    with _torch.no_torch_function():
        return not within_samples.is_settled(args[at], bool(block.within_samples)) and _may_choose(
            block, func
        )


def _to_cut(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> HeavyCall | None:
    """The call, if its samples may be cut. Use this with torch functions off."""
    tensors = operands(args, kwargs)
    for name in _NAMES.get(func, ("input", "weight", "bias", "stride"))[len(args) :] if kwargs else ():
        args = *args, kwargs.get(name, 1 if name == "stride" else None)
    if not _cuts_samples(block, func, args):
        return None
    input = args[func in flops.ADDED_PRODUCTS]
    if not (isinstance(input, Tensor) and are_ordinary(tensors)):
        return None
    spread = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    # A layer runs on the placement of its global weights. Any other operand can follow the input.
    is_layer = func not in _WITHOUT_WEIGHTS
    weights = [t for t in spread if t is not input and (is_layer or is_weight(t) or is_stored(t))]
    assert block.placement is not None
    home = (weights or spread)[0].placement if spread else block.placement
    if not weights and home.flat == block.placement.flat:
        home = block.placement
    if len(home.flat) == 1 or any(tensor.placement.flat != home.flat for tensor in spread):
        return None
    if any(is_weight(t) and not is_whole(t) for t in spread):  # The user has said how to share out the work.
        return None
    may_use_grid = not (weights or _has_gradients(tensors))
    return HeavyCall(func, args, input, home, bool(block.within_samples), may_use_grid)


def _has_gradients(tensors: list[Tensor]) -> bool:
    """Such work stays off a grid, since a program with gradients needs all its tensors on one placement."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _attention_way(
    block: Block, func: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[HeavyCall, Way] | None:
    """How to cut a call of attention within its samples, if it is one and should be."""
    if func is not F.scaled_dot_product_attention:
        return None
    with _torch.no_torch_function():
        if batch_of(func, args, kwargs) is None or (heavy := _to_cut(block, func, args, kwargs)) is None:
            return None
        try:
            way = split_attention.choose(heavy, *args, **kwargs)
        except (TypeError, AttributeError):  # the call itself will say what is wrong
            return None
        return None if way.dim is None else (heavy, way)


def _split_parts(
    block: Block, func: Any, args: Any, kwargs: dict[str, Any]
) -> list[tuple[Tensor, int | None, GlobalTensor]] | None:
    """As `split_batch`, within samples. None leaves the call to that."""
    if func is F.scaled_dot_product_attention:  # `_heavy` cuts it, along with its keys and values.
        return [] if _attention_way(block, func, args, kwargs) else None
    with _torch.no_torch_function():
        if (heavy := _to_cut(block, func, args, kwargs)) is None:
            return None
        tensor, batch = heavy.input, batch_of(func, args, kwargs)
        if batch is None or batch[0][0] is not tensor:
            return None
        if (way := heavy.for_layer(batch[1], samples_in(tensor, batch[1]))).dim is None:
            return None
        heavy.report(way)
        sharding = heavy.sharding(tensor, way)
        if way.groups > 1 and thread.mode is not None:
            thread.mode.grids[way.groups] = sharding.layout.placement
        return [(tensor, tensor.shape[way.dim], _borrowed(tensor, sharding))]


def _by_samples(home: Placement, tensor: Tensor, dim: int, samples: int, *, is_alone: bool) -> Sharding:
    """Once a batch has been cut on a grid, what else belongs to its samples goes to their rows of that.

    Otherwise a denoiser's time embedding would lie on the first ranks, and be sent to the rest at each use.
    """
    kind, shape = tensor.device.type, tuple(tensor.shape)
    grid = thread.mode.grids.get(samples) if thread.mode is not None and is_alone else None
    if grid is not None and grid.flat == home.flat and dim == 0 and samples == shape[0]:
        return within_samples.evenly(home.with_type(kind), shape, None, samples)
    within_samples.report("samples", len(home.flat))
    return between_samples(home, kind, shape, dim, samples)


def _borrowed(tensor: Tensor, sharding: Sharding) -> GlobalTensor:
    if not isinstance(tensor, GlobalTensor):
        commands.compare(tensor)
    elif not tensor.placement.same_ranks(sharding.layout.placement):
        return redistribute.sent(tensor, sharding)
    return redistribute.borrowed(tensor, sharding)


@lru_cache(maxsize=256)
def between_samples(
    placement: Placement, device_type: str, shape: tuple[int, ...], dim: int, samples: int
) -> Sharding:
    if len(placement.flat) == 1:
        return Sharding(Layout.whole(placement.with_type(device_type), shape))
    extents = [count * shape[dim] // samples for count in balanced(samples, *placement.shape)]
    return Sharding(
        Layout.of(placement.with_type(device_type), [split(dim)] * placement.ndim, shape, {dim: extents})
    )


def _counted(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call as it is, and count its arithmetic if every rank does all of it."""
    tensors = operands(args, kwargs)
    if any(isinstance(tensor, GlobalTensor) for tensor in tensors):
        return call(func, args, kwargs)
    result = func(*args, **kwargs)
    if _torch.is_jit_tracing():  # sizes are traced tensors here
        return result
    if (
        commands.is_traced()
        and func in flops.FLOP_COUNTERS
        and result is not NotImplemented
        and all(can_be_global(t) or is_foreign(t) for t in tensors)
    ):
        commands.report(flops=flops.FLOP_COUNTERS[func](result, tensors))
    return result


_RESHAPES = [Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten]

COUNTED = dict.fromkeys(HEAVY, _counted)
HANDLERS = dict.fromkeys(HEAVY, _heavy) | dict.fromkeys(_RESHAPES, _reshape)

"""Splitting heavy work within samples: by tokens, image rows, frames or attention heads.

Each heavy call looks at its own input. If that is whole, badly balanced, or cut where the call cannot keep
the cut, it is cut anew. So a cut that some op has lost is back at the next layer. All of this follows from
shapes and layouts alone, and so is the same on every rank.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode.dispatch import GlobalTensor, flops
from globalmode.engine import commands
from globalmode.layouts import Layout, Placement
from globalmode.layouts.prices import price_on
from globalmode.sbp import split
from globalmode.tensor.metadata import is_stored, spec_of
from globalmode.tensor.sharding import Sharding

_CLOSE = 1.2
"""A cut that sends less is chosen, unless it gives the busiest rank this many times the work of another."""
_TOLERABLE = 1.35
"""A cut that a tensor has already is kept up to this ratio, and so is one of heads."""
_COLLECTIVES_PER_LAYER = 10
"""What a layer of a split sample costs in latency, with the host's time for its lighter ops."""
_FEWEST_PLACES = 64
"""With fewer tokens or pixels on a rank, the time goes into reading weights, which no cut shortens."""

_CONVOLUTIONS = flops.CONVOLUTIONS + flops.TRANSPOSED_CONVOLUTIONS
_BY_ROWS = [F.linear, F.bilinear, *flops.PRODUCTS, *flops.ADDED_PRODUCTS]


def is_settled(input: Any, is_asked: bool) -> bool:
    """The quick answer for most calls: the input is an evenly split batch, or too small to think about."""
    if not isinstance(input, GlobalTensor):
        return (
            not is_asked
            and isinstance(input, Tensor)
            and input.ndim > 1
            and input.numel() < _FEWEST_PLACES**2
        )
    cuts = input.global_layout.cuts
    return len(cuts) == 1 and 0 in cuts and max(cuts[0]) * len(cuts[0]) <= _TOLERABLE * sum(cuts[0])


def pays(func: Any, input: Tensor, args: Sequence[Any], ranks: int) -> bool:
    """Whether a call is large enough to have its input cut, and so to start the layers after it that way.

    One whose sample is cut already only has to be worth a collective.
    """
    price, (work, places) = price_on(input.device.type), _estimate(func, input, args)
    cuts = _cuts(input)
    if cuts.keys() - {0} or (cuts and spec_of(input).sharding.cycles > 1):  # type: ignore[arg-type]
        return work >= price.per_collective
    present = math.prod(max(extents) / sum(extents) for extents in cuts.values())
    cost = _COLLECTIVES_PER_LAYER * price.per_collective + input.nbytes / ranks * price.per_byte
    return places >= _FEWEST_PLACES * ranks and work * (present - 1 / ranks) >= cost


def _estimate(func: Any, input: Tensor, args: Sequence[Any]) -> tuple[int, int]:
    """A call's flops, and its number of tokens or pixels."""
    other = (
        args[2 if func in flops.ADDED_PRODUCTS else 1]
        if len(args) > 1 + (func in flops.ADDED_PRODUCTS)
        else None
    )
    if not isinstance(other, Tensor) or not input.numel() or other.ndim < 2 or func is F.embedding:
        return 0, 0
    if func in _CONVOLUTIONS:
        stride = args[3] if len(args) > 3 and func in flops.CONVOLUTIONS else 1
        steps = stride ** (input.ndim - 2) if isinstance(stride, int) else math.prod(stride)
        places = input.numel() // input.shape[1] // max(steps, 1)
        return 2 * places * other.numel(), places
    if func is F.scaled_dot_product_attention:
        return 4 * input.numel() * other.shape[-2], input.shape[0] * input.shape[-2]
    width = (
        4 * input.shape[-1]
        if func is F.multi_head_attention_forward
        else other.shape[-1 - (func is F.linear)]
    )
    return 2 * input.numel() * width, input.numel() // input.shape[-1]


def part_dims(func: Any, tensor: Tensor) -> list[int]:
    """The dimensions of a heavy call's input along which a sample may be cut, the best one first."""
    if func in _CONVOLUTIONS:  # Video models take frames apart, and rarely rows.
        return sorted(range(2, tensor.ndim), key=lambda dim: dim != tensor.ndim - 2)
    if func is F.embedding:
        return list(range(1, tensor.ndim))
    if func is F.multi_head_attention_forward:
        return [0]
    return [*range(1, tensor.ndim - 1), 0] if func in _BY_ROWS else []


def name_of_part(func: Any, tensor: Tensor, dim: int) -> str:
    if func not in _CONVOLUTIONS:
        return "tokens" if dim or tensor.ndim == 2 or func is F.multi_head_attention_forward else "samples"
    names = ["time steps"] if tensor.ndim == 3 else ["frames", "rows", "columns"]
    return names[dim - tensor.ndim] if dim else "samples"


def choose(tensor: Tensor, batch: int, samples: int, parts: Sequence[int], ranks: int) -> int | None:
    """The dimension along which to cut the tensor evenly, or None to leave it as a batch would be left."""
    shares = {dim: share(tensor.shape[dim], ranks) for dim in parts if tensor.shape[dim] > 1}
    if not shares or not tensor.numel():
        return None
    best, cuts = min(shares.values()), _cuts(tensor)
    if not cuts and share(samples, ranks) <= _CLOSE * best:
        return None
    if cuts:
        shares = {batch: share(tensor.shape[batch], ranks)} | shares
        best, present = min(shares.values()), math.prod(max(each) / sum(each) for each in cuts.values())
        if cuts.keys() <= {batch, *parts} and present <= _TOLERABLE * best:
            return None
    return next(dim for dim, own in shares.items() if own <= _CLOSE * best)


def _cuts(tensor: Tensor) -> dict[int, tuple[int, ...]]:
    is_split = isinstance(tensor, GlobalTensor) and tensor.numel() and not is_stored(tensor)
    return tensor.global_layout.cuts if is_split else {}  # type: ignore[attr-defined]


def share(units: int, ranks: int) -> float:
    """The busiest rank's."""
    return -(-units // ranks) / units


def evenly(tensor: Tensor, dim: int, home: Placement) -> Sharding:
    return Sharding(Layout.of(home.with_type(tensor.device.type), [split(dim)] * home.ndim, tensor.shape))


def is_left_alone(query: Tensor, ranks: int) -> bool:
    """Whether attention is well served by its samples, or by the heads that are split already."""
    if query.ndim != 4 or not query.numel():
        return True
    cuts, (samples, *parts) = _cuts(query), [share(units, ranks) for units in query.shape[:3]]
    if not cuts:
        return samples <= _CLOSE * min(parts)
    present = math.prod(max(extents) / sum(extents) for extents in cuts.values())
    return cuts.keys() <= {0, 1} and present <= _TOLERABLE * min(samples, *parts)


def goes_by_heads(
    query: Tensor, key: Tensor, value: Tensor, ranks: int, *, is_causal: bool, has_rule_by_queries: bool
) -> bool:
    """By heads, queries, keys, values and the result swap their tokens for heads, as in Ulysses.

    By queries, keys and values are gathered. If both are well balanced, the one that sends less is taken.
    """
    by_heads, by_queries = share(query.shape[1], ranks), share(query.shape[2], ranks)
    sends_less = 4 * query.numel() < ranks * (key.numel() + value.numel())
    if not has_rule_by_queries:
        return True
    return by_heads <= by_queries * (_TOLERABLE if is_causal or sends_less else 1 / _CLOSE)


def report(how: str, ranks: int) -> None:
    if commands.is_traced():
        commands.report(spread=f"by {how}, over {ranks} ranks")


def attention(
    home: Placement,
    cut: Callable[[Tensor, Sharding], Tensor],
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """`scaled_dot_product_attention` by heads or by queries, or None if it is to run as its operands lie."""
    ranks = len(home.flat)
    if is_left_alone(query, ranks) or not (key.ndim == value.ndim == 4 and key.numel()) or dropout_p:
        return None
    heads, length = query.shape[1:3]
    is_flash = not is_causal and attn_mask is None and query.itemsize == 2
    if not goes_by_heads(
        query, key, value, ranks, is_causal=is_causal, has_rule_by_queries=query.is_cpu or is_flash
    ):
        report("queries, for attention", ranks)
        if _cuts(query).keys() != {2} or choose(query, 2, 1, [2], ranks) is not None:
            query = cut(query, evenly(query, 2, home))
        if is_causal and attn_mask is None:  # The kernel would count each rank's queries from 0.
            everything = torch.ones(length, key.shape[2], dtype=torch.bool, device=query.device)
            attn_mask, is_causal = everything.tril(), False
        return attend(query, key, value, attn_mask, 0.0, is_causal, **options)

    had = spec_of(query).sharding if _cuts(query).keys() == {2} else None  # type: ignore[arg-type]
    report("heads, for attention", ranks)

    def by_heads(part: Tensor) -> Tensor:
        count = part.shape[1]
        if count == heads or count % ranks == 0:  # Shared heads travel once, if they divide as the others do.
            part = cut(part, evenly(part, 1, home))
        if not (options.get("enable_gqa") and count < heads and heads % count == 0):
            return part
        part = part.repeat_interleave(heads // count, 1)
        return part if count % ranks == 0 else cut(part, evenly(part, 1, home))

    result = attend(*map(by_heads, (query, key, value)), attn_mask, 0.0, is_causal, **options)
    # An even cut is left to the next layer, which may want only a slice of the tokens.
    if had is None or had == evenly(query, 2, home):
        return result
    return cut(result, had._replace(layout=replace(had.layout, shape=tuple(result.shape))))

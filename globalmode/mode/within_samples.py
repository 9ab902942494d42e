"""Splitting heavy work within samples: by tokens, image rows, frames or attention heads.

Each heavy call looks at its own input. If that is whole, badly balanced, or cut where the call cannot keep the
cut, it is cut anew. So a cut that some op has lost is back at the next layer. All of this follows from shapes
and layouts alone, and so is the same on every rank.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode.dispatch import GlobalTensor, flops
from globalmode.layouts import Layout, Placement
from globalmode.sbp import split
from globalmode.tensor.metadata import is_stored, spec_of
from globalmode.tensor.sharding import Sharding

_CLOSE = 1.2
"""A cut that sends less is chosen, unless it gives the busiest rank this many times the work of another."""
_TOLERABLE = 1.35
"""A cut that a tensor has already is kept up to this ratio."""

_CONVOLUTIONS = flops.CONVOLUTIONS + flops.TRANSPOSED_CONVOLUTIONS
_BY_ROWS = [F.linear, F.bilinear, *flops.PRODUCTS, *flops.ADDED_PRODUCTS]


def part_dims(func: Any, tensor: Tensor) -> list[int]:
    """The dimensions of a heavy call's input along which a sample may be cut, the best one first."""
    if func in _CONVOLUTIONS:  # Video models take frames apart, and rarely rows.
        return sorted(range(2, tensor.ndim), key=lambda dim: dim != tensor.ndim - 2)
    if func is F.embedding:
        return list(range(1, tensor.ndim))
    if func is F.multi_head_attention_forward:
        return [0]
    return [*range(1, tensor.ndim - 1), 0] if func in _BY_ROWS else []


def choose(tensor: Tensor, batch: int, samples: int, parts: Sequence[int], ranks: int) -> int | None:
    """The dimension along which to cut the tensor evenly, or None to leave it as a batch would be left."""
    shares = {dim: _share(tensor.shape[dim], ranks) for dim in parts if tensor.shape[dim] > 1}
    if not shares or not tensor.numel():
        return None
    best = min(shares.values())
    if not isinstance(tensor, GlobalTensor) or not tensor.global_layout.cuts or is_stored(tensor):
        if _share(samples, ranks) <= _CLOSE * best:
            return None
    else:
        cuts, best = tensor.global_layout.cuts, min(best, _share(tensor.shape[batch], ranks))
        present = math.prod(max(extents) / sum(extents) for extents in cuts.values())
        if cuts.keys() <= {batch, *parts} and present <= _TOLERABLE * best:
            return None
        shares = {batch: _share(tensor.shape[batch], ranks)} | shares
    return next(dim for dim, share in shares.items() if share <= _CLOSE * best)


def _share(units: int, ranks: int) -> float:
    """The busiest rank's."""
    return -(-units // ranks) / units


def evenly(tensor: Tensor, dim: int, home: Placement) -> Sharding:
    return Sharding(Layout.of(home.with_type(tensor.device.type), [split(dim)] * home.ndim, tensor.shape))


def goes_by_batch(query: Tensor, ranks: int) -> bool:
    """Whether attention is as well served by its samples, and is not cut otherwise already."""
    if query.ndim != 4 or not query.numel():
        return True
    samples, *parts = (_share(units, ranks) for units in query.shape[:3])
    cuts = query.global_layout.cuts if isinstance(query, GlobalTensor) else {}
    return samples <= _CLOSE * min(parts) and cuts.keys() <= {0}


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
    """`scaled_dot_product_attention` by heads or by queries, or None if the batch serves as well.

    By heads, queries, keys, values and the result swap their tokens for heads, as in Ulysses. By queries, keys
    and values are gathered. Of the two, the one that sends less is taken if both are well balanced.
    """
    ranks = len(home.flat)
    if goes_by_batch(query, ranks) or not (key.ndim == value.ndim == 4 and key.numel()) or dropout_p:
        return None
    heads, length = query.shape[1:3]
    had = spec_of(query).sharding if isinstance(query, GlobalTensor) and query.global_layout.cuts else None
    by_heads, by_queries = _share(heads, ranks), _share(length, ranks)
    if not query.is_cpu and (is_causal or attn_mask is not None or query.itemsize > 2):
        by_queries = 1.0  # Only the flash kernel has a rule for it.
    swapped, gathered = 4 * query.numel() // ranks, key.numel() + value.numel()
    is_grouped = bool(options.get("enable_gqa")) and not (heads % key.shape[1] or heads % value.shape[1])
    if by_heads <= by_queries * (_CLOSE if is_causal or swapped <= gathered else 1 / _CLOSE):
        if is_grouped:
            key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
        query, key, value = (
            cut(t, evenly(t, 1, home)) if t.shape[1] == heads else t for t in (query, key, value)
        )
        result = attend(query, key, value, attn_mask, 0.0, is_causal, **options)
        # An even cut is left to the next layer, which may want only a slice of the tokens.
        if had is None or set(had.layout.cuts) != {2} or had == evenly(query, 2, home):
            return result
        return cut(result, had._replace(layout=replace(had.layout, shape=tuple(result.shape))).stored(False))
    if choose(query, 0, 1, [2], ranks) is not None or (had is not None and set(had.layout.cuts) != {2}):
        query = cut(query, evenly(query, 2, home))
    if is_causal and attn_mask is None:  # The kernel would count each rank's queries from 0.
        attn_mask, is_causal = (
            torch.ones(length, key.shape[2], dtype=torch.bool, device=query.device).tril(),
            False,
        )
    return attend(query, key, value, attn_mask, 0.0, is_causal, **options)

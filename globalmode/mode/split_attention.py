"""`scaled_dot_product_attention` on a sample that is cut among ranks: by heads, or by queries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from globalmode.dispatch import GlobalTensor
from globalmode.layouts.spreading import TOLERABLE, Way
from globalmode.mode.within_samples import HeavyCall, busiest, evenly
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.sharding import Sharding


def choose(
    call: HeavyCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Way:
    if dropout_p or not all(t.ndim == 4 and t.numel() and len(t) == len(query) for t in (query, key, value)):
        return Way(1)
    is_flash = not is_causal and attn_mask is None and query.itemsize == 2
    return call.for_attention(key, value, is_causal=is_causal, has_rule_by_queries=query.is_cpu or is_flash)


def run(
    call: HeavyCall,
    way: Way,
    cut: Callable[[Tensor, Sharding], Tensor],
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    (heads, length), target = query.shape[1:3], call.sharding(query, way)
    by_tokens = call.sharding(query, way._replace(dim=2))
    had = spec_of(query).sharding if isinstance(query, GlobalTensor) else None
    if had and (had.layout.placement != by_tokens.layout.placement or had.layout.sbp != by_tokens.layout.sbp):
        had = None
    if way.dim == 2:
        if had is None or busiest(had.layout.cuts) > TOLERABLE * way.share:
            query = cut(query, target)
        if is_causal and attn_mask is None:  # The kernel would count each rank's queries from 0.
            rows = torch.arange(length, device=query.device).view(-1, 1).expand(len(query), 1, -1, -1)
            rows = cut(rows, _resized(spec_of(query).sharding, rows))  # type: ignore[arg-type]
            attn_mask, is_causal = rows >= torch.arange(key.shape[2], device=query.device), False
        key, value = (
            cut(t, _for_all_queries(call, t, way)) if _is_apart(t, query) else t for t in (key, value)
        )
        return attend(query, key, value, attn_mask, 0.0, is_causal, **options)

    ranks = len(call.home.flat) // way.groups

    def by_heads(part: Tensor) -> Tensor:
        count = part.shape[1]
        if count == heads or count % ranks == 0:  # Shared heads travel once, if they divide as the others do.
            part = cut(part, call.sharding(part, way))
        if not (options.get("enable_gqa") and count < heads and heads % count == 0):
            return part
        part = part.repeat_interleave(heads // count, 1)
        return part if count % ranks == 0 else cut(part, call.sharding(part, way))

    result = attend(*map(by_heads, (query, key, value)), attn_mask, 0.0, is_causal, **options)
    # An even cut is left to the next layer, which may want only a slice of the tokens.
    if had is None or had == by_tokens:
        return result
    return cut(result, _resized(had, result))


def _resized(sharding: Sharding, like: Tensor) -> Sharding:
    return sharding._replace(layout=replace(sharding.layout, shape=tuple(like.shape)))


def _for_all_queries(call: HeavyCall, tensor: Tensor, way: Way) -> Sharding:
    return evenly(call.home.with_type(tensor.device.type), tuple(tensor.shape), None, way.groups)


def _is_apart(one: Tensor, other: Tensor) -> bool:
    return isinstance(one, GlobalTensor) and not one.placement.same_ranks(other.placement)  # type: ignore[attr-defined]

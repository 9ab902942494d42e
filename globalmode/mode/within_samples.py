"""Splitting heavy work within samples: by tokens, image rows, frames or attention heads.

Each heavy call looks at its own input. If that is whole, badly balanced, or cut where the call cannot keep
the cut, it is cut anew. So a cut that some op has lost is back at the next layer. All of this follows from
shapes and layouts alone, and so is the same on every rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from globalmode.dispatch import GlobalTensor, flops
from globalmode.engine import commands
from globalmode.layouts import Layout, Placement
from globalmode.layouts.spreading import CLOSE, TOLERABLE, Way, decide, share
from globalmode.sbp import broadcast, split
from globalmode.tensor.metadata import is_stored, spec_of
from globalmode.tensor.sharding import Sharding

_COLLECTIVES_PER_LAYER = 10
"""What a layer of a split sample costs in latency, with the host's time for its lighter ops.

A convolution counts double: it comes with a halo and a norm over space, and smaller ones usually follow.
"""
_FEWEST_PLACES = 64
"""With fewer tokens or pixels on a rank, the time goes into reading weights, which no cut shortens."""

_CONVOLUTIONS = flops.CONVOLUTIONS + flops.TRANSPOSED_CONVOLUTIONS
_BY_ROWS = [F.linear, F.bilinear, *flops.PRODUCTS, *flops.ADDED_PRODUCTS]


def is_settled(input: Any, is_asked: bool) -> bool:
    """The quick answer for most calls: the input is an evenly split batch, or too small to think about."""
    if not isinstance(input, GlobalTensor):
        is_small = isinstance(input, Tensor) and input.ndim > 1 and input.numel() < _FEWEST_PLACES**2
        return is_small and not is_asked
    cuts = input.global_layout.cuts
    return len(cuts) == 1 and 0 in cuts and busiest(cuts) * len(input.placement.flat) <= TOLERABLE


@dataclass
class HeavyCall:
    """A call whose samples may be cut among the ranks of `home`. Use it with torch functions off."""

    func: Any
    args: Sequence[Any]
    input: Tensor
    home: Placement
    is_asked: bool
    may_use_grid: bool
    """Whether the ranks may be viewed as samples x parts, which is another placement than `home`."""

    def for_layer(self, batch: int, samples: int) -> Way:
        """How to cut the input of anything but attention. `samples` lie along its dimension `batch`."""
        shape, cuts = self.input.shape, self._cuts
        parts = [dim for dim in _part_dims(self.func, len(shape)) if shape[dim] > 1]
        if not parts or not shape.numel():
            return Way(1)
        groups = self._groups if batch == 0 and samples == shape[0] and 0 not in parts[:1] else 1
        if not cuts:
            ways = [Way(share(samples, self._ranks))]
        else:
            is_flattened = self.func in _BY_ROWS and len(cuts) > 1
            can_keep = cuts.keys() <= {batch, *parts} and not (is_flattened and not _can_flatten(cuts))
            ways = [self._as_it_lies(can_keep, groups), self._way(batch, 1)]
        ways += [
            self._way(dim, count) for count in sorted({groups, 1})[::-1] for dim in parts if dim or count == 1
        ]
        return self._decide(ways)

    def for_attention(self, key: Tensor, value: Tensor, *, is_causal: bool, has_rule_by_queries: bool) -> Way:
        """By heads (dimension 1), all four tensors swap their tokens for heads, as in Ulysses.

        By queries (dimension 2), keys and values are gathered.
        """
        query, cuts = self.input, self._cuts
        ways = [Way(share(len(query), self._ranks))]
        if cuts:
            ways = [self._as_it_lies(cuts.keys() <= {0, 1}, self._groups)]
        for groups in sorted({self._groups, 1})[::-1]:
            heads, queries = self._way(1, groups), self._way(2, groups)
            sends_less = 4 * query.numel() < self._ranks // groups * (key.numel() + value.numel())
            if not has_rule_by_queries:
                ways.append(heads)
            else:  # Under a causal mask the last queries have the most keys, and by queries all count.
                ways += (
                    [heads._replace(slack=TOLERABLE), queries]
                    if is_causal or sends_less
                    else [queries, heads]
                )
        return self._decide(ways)

    def sharding(self, tensor: Tensor, way: Way) -> Sharding:
        assert way.dim is not None
        home = self.home.with_type(tensor.device.type)
        return evenly(home, tuple(tensor.shape), way.dim, way.groups)

    def report(self, way: Way) -> None:
        if commands.is_traced():
            assert way.dim is not None
            part = _name_of_part(self.func, self.input.ndim, way.dim)
            if way.groups > 1:
                report(f"samples and {part}", f"{way.groups} x {self._ranks // way.groups}")
            else:
                report(part, self._ranks)

    @property
    def _ranks(self) -> int:
        return len(self.home.flat)

    @cached_property
    def _cuts(self) -> dict[int, tuple[int, ...]]:
        input = self.input
        is_split = isinstance(input, GlobalTensor) and input.numel() and not is_stored(input)
        return input.global_layout.cuts if is_split else {}  # type: ignore[attr-defined]

    @cached_property
    def _is_cut_within(self) -> bool:
        return bool(self._cuts.keys() - {0} or (self._cuts and spec_of(self.input).sharding.cycles > 1))  # type: ignore[arg-type]

    @cached_property
    def _groups(self) -> int:
        """Each group has one sample, since `linear` could not flatten several with their tokens.

        Samples that are cut among all ranks move to a grid only at a model's first layer, which widens them.
        Anywhere else a residual connection would stay behind, and each layer would move its input again.
        """
        samples, weight = len(self.input), self.args[1] if len(self.args) > 1 else None
        is_layer = (
            self.func in (F.linear, *flops.CONVOLUTIONS) and isinstance(weight, Tensor) and weight.ndim > 1
        )
        is_first = is_layer and weight.shape[0] >= 8 * self.input.shape[-1 if self.func is F.linear else 1]  # type: ignore[union-attr]
        if self._is_cut_within and 0 not in self._cuts and not is_first:
            return 1
        return samples if self.may_use_grid and samples < self._ranks and self._ranks % samples == 0 else 1

    def _as_it_lies(self, can_keep: bool, groups: int) -> Way:
        """A cut that the call cannot keep counts as none. So does one that sends more than a grid would."""
        assert isinstance(self.input, GlobalTensor)
        if groups > 1:
            can_keep &= 0 in self._cuts
        elif not self.may_use_grid:
            can_keep &= self.input.placement.same_ranks(self.home)
        return Way(busiest(self._cuts) if can_keep else 1, TOLERABLE)

    def _way(self, dim: int, groups: int) -> Way:
        """The first cut pays for the layers after it. A sample that is cut already only has to move."""
        own = share(self.input.shape[dim], self._ranks // groups) / groups
        if self._is_cut_within:
            return Way(own, CLOSE, 1, 0, dim, groups)
        collectives = _COLLECTIVES_PER_LAYER * (1 + (self.func in _CONVOLUTIONS))
        return Way(own, CLOSE, collectives, self.input.nbytes / self._ranks, dim, groups)

    def _decide(self, ways: Sequence[Way]) -> Way:
        work: int | None = None
        if not self.is_asked:
            work, places = _estimate(self.func, self.input, self.args)
            work *= self._is_cut_within or places >= _FEWEST_PLACES * self._ranks
        return decide(ways, work, self.input.device.type)


def busiest(cuts: dict[int, tuple[int, ...]]) -> float:
    return math.prod(max(extents) / (sum(extents) or 1) for extents in cuts.values())


def _can_flatten(cuts: dict[int, tuple[int, ...]]) -> bool:
    return cuts.keys() == {0, 1} and set(cuts[0]) == {1}


def _estimate(func: Any, input: Tensor, args: Sequence[Any]) -> tuple[int, int]:
    """A call's flops, and its number of tokens or pixels."""
    at = 1 + (func in flops.ADDED_PRODUCTS)
    other = args[at] if len(args) > at else None
    if not isinstance(other, Tensor) or other.ndim < 2 or func is F.embedding:
        return 0, 0
    if func in _CONVOLUTIONS:
        stride = args[3] if len(args) > 3 and func in flops.CONVOLUTIONS else 1
        steps = math.prod(stride if isinstance(stride, Sequence) else [stride] * (input.ndim - 2))
        places = input.numel() // input.shape[1] // max(steps, 1)
        return 2 * places * other.numel(), places
    if func is F.scaled_dot_product_attention:
        return 4 * input.numel() * other.shape[-2], input.shape[0] * input.shape[-2]
    is_four_layers = func is F.multi_head_attention_forward
    width = 4 * input.shape[-1] if is_four_layers else other.shape[-1 - (func is F.linear)]
    return 2 * input.numel() * width, input.numel() // input.shape[-1]


def _part_dims(func: Any, ndim: int) -> list[int]:
    """The dimensions of a heavy call's input along which a sample may be cut, the best one first."""
    if func in _CONVOLUTIONS:  # Video models take frames apart, and rarely rows.
        return sorted(range(2, ndim), key=lambda dim: dim != ndim - 2)
    if func is F.embedding:
        return list(range(1, ndim))
    if func is F.multi_head_attention_forward:
        return [0]
    return [*range(1, ndim - 1), 0] if func in _BY_ROWS else []


def _name_of_part(func: Any, ndim: int, dim: int) -> str:
    if func is F.scaled_dot_product_attention:
        return f"attention {'heads' if dim == 1 else 'queries'}"
    if func not in _CONVOLUTIONS:
        return "tokens" if dim or ndim == 2 or func is F.multi_head_attention_forward else "samples"
    names = ["time steps"] if ndim == 3 else ["frames", "rows", "columns"]
    return names[dim - ndim] if dim else "samples"


@lru_cache(maxsize=1024)
def evenly(home: Placement, shape: tuple[int, ...], dim: int | None, groups: int) -> Sharding:
    """Cut along `dim`, by all ranks or within each of the `groups`. With None, a group's ranks are alike."""
    part = broadcast if dim is None else split(dim)
    if groups == 1:
        return Sharding(Layout.of(home, [part] * home.ndim, shape))
    return Sharding(Layout.of(home.in_rows(groups), [split(0), part], shape))


def report(how: str, ranks: int | str) -> None:
    if commands.is_traced():
        commands.report(spread=f"by {how}, over {ranks} ranks")

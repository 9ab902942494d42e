"""Ops that slide a window along a split dimension of space or time: each rank fetches a halo of rows.

The result is cut evenly, however the input was. So tensors of one size have one cut, which skip
connections need.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import Args, operands
from globalmode.boxing.halos import Span, halos_for
from globalmode.cache import Cache
from globalmode.comm import agreement, tracing, world
from globalmode.engine.decompositions.helpers import assembled, is_cut, sharding_of
from globalmode.engine.lopsided import is_on_one_rank
from globalmode.engine.propagation.results import ResultMeta, UnknownResults, infer
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, partial_sum
from globalmode.tensor.cache_keys import describe_into
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import broadcast_spec

_RESULTS: Cache[tuple[Any, ...], Any] = Cache()


def cut_in_space(x: Tensor, ndim: int, *, mixes_channels: bool = False) -> int | None:
    """The one split dimension among the last `ndim`, if it is worth keeping.

    A tensor that lies on one rank is a slice of a batch, whichever dimension counts as its split one. And the
    compiler's graphs have no step for a halo.
    """
    if not isinstance(x, GlobalTensor) or not is_cut(x) or x.ndim <= ndim or not agreement.is_in_step():
        return None
    spec = spec_of(x)
    dims = [dim for dim in spec.layout.cuts if dim >= x.ndim - ndim]
    if len(dims) != 1 or is_on_one_rank(spec) or spec.sharding.cycles > 1 or spec.sharding.is_stored:
        return None
    return None if (mixes_channels and 1 in spec.layout.cuts) or spec.has_bits else dims[0]


def results_of(op: Op, args: Args) -> Any:
    """The op's result with a `ResultMeta` for each tensor, or None if torch would refuse the arguments."""
    key: list[Any] = [id(op), _torch.kernel_choices()]
    tensors: list[Any] = []
    describe_into(key, args, tensors, any_number=False)
    if (frozen := tuple(key)) not in _RESULTS:
        placement = next(t.placement for t in tensors if isinstance(t, GlobalTensor))
        specs = [spec_of(t) if isinstance(t, GlobalTensor) else broadcast_spec(t, placement) for t in tensors]
        try:
            with _torch.untraced():
                results = infer(op, args, {}, specs, None)
        except UnknownResults:
            results = None
        metas = results if isinstance(results, tuple) else [results]
        is_fit = results is not None and all(0 not in meta.shape for meta in metas if meta)
        _RESULTS.keep(frozen, results if is_fit and len({t.device for t in operands(args)}) == 1 else None)
    return _RESULTS[frozen]


class Windows:
    """One op's way from `x` to a result of `shape`. `needs` gives the rows of `x` for some rows of that."""

    def __init__(self, x: Tensor, dim: int, shape: Sequence[int], needs: Callable[[int, int], Span]) -> None:
        self.x, self.dim, self.source = x, dim, sharding_of(x)
        layout = self.source.layout
        self.target, (self.start, self.stop), self.is_idle = _even(layout, dim, tuple(shape), world.rank())
        rows = pairwise(self.target.layout.starts[dim])
        self.halos = halos_for(layout, dim, tuple(needs(*own) if own[0] < own[1] else (0, 0) for own in rows))

    def block(self) -> Tensor:
        """The rows of `x` that this rank needs, from `halos.span[0]` on. A collective."""
        return self.halos.block(piece_in(self.x, self.source))

    def result(self, rows: Tensor | None, first: int, meta: ResultMeta) -> Tensor:
        """`rows` has the result's rows from `first` on, with this rank's among them."""
        own = None if rows is None else rows.narrow(self.dim, self.start - first, self.stop - self.start)
        return assembled(own, self.target, meta.dtype, meta.stride)

    def summed(self, term: Tensor | None, meta: ResultMeta) -> Tensor:
        """A partial sum over the pieces, such as a weight's gradient."""
        layout = self.source.layout
        sbp = [broadcast if entry.dim is None else partial_sum for entry in layout.sbp]
        return assembled(
            term, Sharding(Layout.of(layout.placement, sbp, meta.shape)), meta.dtype, meta.stride
        )

    def record_work(self, flops: int) -> None:
        layout = self.target.layout
        own, total = math.prod(layout.piece_shape(world.rank())), math.prod(layout.shape)
        is_split = any(max(extents) < sum(extents) for extents in layout.cuts.values())
        tracing.record_work(flops, flops * own // total, is_split)


@lru_cache(maxsize=1024)
def _even(source: Layout, dim: int, shape: tuple[int, ...], rank: int) -> tuple[Sharding, Span, bool]:
    """The result's sharding, the rank's rows of it, and whether its piece is empty."""
    others = {other: extents for other, extents in source.cuts.items() if other != dim}
    layout = Layout.of(source.placement, source.sbp, shape, others)
    return (
        Sharding(layout),
        (layout.region(rank) or [(0, 0)] * len(shape))[dim],
        0 in layout.piece_shape(rank),
    )


def whole_on(weight: Tensor, ranks_of: Sharding) -> Tensor:
    if not isinstance(weight, GlobalTensor):
        return weight.detach()
    return piece_in(weight, Sharding(Layout.whole(ranks_of.layout.placement, weight.shape)))


def along(values: Sequence[int], axis: int) -> int:
    """A list of one value stands for every axis."""
    return values[axis % len(values)]


def with_value(values: Sequence[int], axis: int, count: int, value: int) -> list[int]:
    return [value if at == axis else along(values, at) for at in range(count)]

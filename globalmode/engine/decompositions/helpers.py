"""Going from global tensors to their pieces and back, for decompositions."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from globalmode.comm import tracing, world
from globalmode.layouts import Layout, balanced
from globalmode.sbp import broadcast, partial_sum, split
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, everywhere
from globalmode.tensor.spec import can_be_global, make_spec
from globalmode.tensor.wrapping import wrap


def is_cut(x: Tensor | None, dims: Iterable[int] | None = None) -> bool:
    """Whether `x` has elements and is split, along one of `dims` if they are given."""
    if not isinstance(x, GlobalTensor) or not x.numel():
        return False
    cuts = x.global_layout.cuts
    return bool(cuts) if dims is None else any(dim in cuts for dim in dims)


def sharding_of(x: Tensor) -> Sharding:
    """The sharding of a global tensor once its partial sums are summed."""
    assert isinstance(x, GlobalTensor)
    return spec_of(x).sharding.summed()


def assembled(
    piece: Tensor | None,
    sharding: Sharding,
    dtype: torch.dtype,
    stride: Sequence[int] | None = None,
    lopsided: bool = False,
) -> GlobalTensor:
    """A global tensor that owns `piece`. A rank that had no part in the work gives None, for zeros."""
    spec = make_spec(sharding, dtype, stride, lopsided)
    return wrap(spec.empty().zero_() if piece is None else spec.conform(piece), spec)


def summed(x: Tensor) -> Tensor:
    """`x` with its partial sums summed now, rather than at each use."""
    if not isinstance(x, GlobalTensor) or not x.global_layout.is_partial:
        return x
    sharding = sharding_of(x)
    return assembled(piece_in(x, sharding), sharding, x.dtype)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Kernels compute in at least single precision."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def summaries(
    x: Tensor, dims: Sequence[int], summarize: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Reduce each piece along `dims`, and share the results in one collective.

    `summarize` keeps those dimensions, with size 1. In each result they run over the pieces that have
    elements, and are no longer split.
    """
    source = sharding_of(x)
    layout, piece = source.layout, piece_in(x, source)
    found = summarize(piece if piece.numel() else piece.new_zeros([1] * x.ndim))
    extents = {d: [min(n, 1) for n in cut] if d in dims else list(cut) for d, cut in layout.cuts.items()}
    shape = [sum(extents.get(d, [1])) if d in dims else n for d, n in enumerate(layout.shape)] + [len(found)]
    cycles = 1 if is_cut(x, dims) else source.cycles
    apart = Sharding(Layout.of(layout.placement, layout.sbp, shape, extents), cycles)
    sbp = [broadcast if entry.dim in dims else entry for entry in layout.sbp]
    shared = Sharding(Layout.of(layout.placement, sbp, shape, extents), cycles)
    own = (
        torch.stack(list(found), -1)
        if piece.numel()
        else found[0].new_empty(apart.layout.piece_shape(world.rank()))
    )
    return list(assembled(reshard(own, apart, shared), shared, own.dtype).unbind(-1))


class Rows:
    """One dimension cut into runs, in order, by the axes that split some tensor."""

    def __init__(self, pattern: Layout, extents: Sequence[int]) -> None:
        self.pattern = pattern
        self.extents = tuple(extents)
        self.size = sum(extents)
        self.starts = self.sharding([self.size], 0).layout.starts[0]
        self.start, self.stop = (self.sharding([self.size], 0).layout.region(world.rank()) or [(0, 0)])[0]

    @staticmethod
    def of(x: Tensor, dim: int) -> "Rows":
        """The cut of a split tensor along `dim`: the one that it has, or else an even one."""
        layout, cycles, _ = sharding_of(x)
        if list(layout.cuts) == [dim] and cycles == 1:
            return Rows(layout, layout.cuts[dim])
        return Rows(layout, balanced(x.shape[dim], *_parts(layout)))

    def recut(self, extents: Sequence[int]) -> "Rows":
        return Rows(self.pattern, extents)

    def evened(self, size: int) -> "Rows":
        return self.recut(balanced(size, *_parts(self.pattern)))

    def counted(self, count: int) -> "Rows":
        """The cut in which each rank has as many rows as it says. A collective."""
        ones = self.recut([1] * len(self.extents))
        device = world.local_device(self.pattern.placement.type)
        own = torch.full([ones.stop - ones.start], count, device=device)
        return self.recut(
            reshard(own, ones.sharding([ones.size], 0), everywhere(device.type, (ones.size,))).tolist()
        )

    def is_lopsided(self, source: "Rows") -> bool:
        """Whether these rows, picked from `source`, should be evened out before heavy work."""
        in_step = all(own * source.size == had * self.size for own, had in zip(self.extents, source.extents))
        return not in_step and self.extents != self.evened(self.size).extents

    def sharding(self, shape: Sequence[int], dim: int | None, *, partial: bool = False) -> Sharding:
        """Cut along `dim`. With None the tensor is whole, or is a partial sum over the pieces."""
        own = partial_sum if partial else broadcast if dim is None else split(dim)
        sbp = [broadcast if entry.dim is None else own for entry in self.pattern.sbp]
        return Sharding(Layout.of(self.pattern.placement, sbp, shape, {dim or 0: self.extents}))

    def piece(self, x: Tensor, dim: int | None) -> Tensor:
        """This rank's rows of `x`, not to be written to; all of it if it is broadcast along `dim`."""
        has_rows = dim is not None and dim >= 0 and x.shape[dim] == self.size
        layout = self.sharding(x.shape, dim if has_rows else None).layout
        return piece_in(x, Sharding(layout.on(x.device.type)))

    def record_work(self, flops: int) -> None:
        own = flops * (self.stop - self.start) // max(self.size, 1)
        tracing.record_work(flops, own, max(self.extents) < self.size)

    def __bool__(self) -> bool:
        """Whether this rank has any rows."""
        return self.stop > self.start


def _parts(layout: Layout) -> list[int]:
    return [size for size, entry in zip(layout.placement.shape, layout.sbp) if entry.dim is not None]


def are_dense(*tensors: Tensor) -> bool:
    return all(map(can_be_global, tensors))

"""Where a view lies among the pieces of the tensor that owns the memory.

Every view op comes down to a shape, strides and an offset in its base's memory, so one piece of
geometry serves them all. Along each split, that memory is a run of equal *periods*, each cut among the
ranks at the same bytes. A view is split too if those cuts fall between the rows of one of its dimensions.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from globalmode.comm import world
from globalmode.layouts import Layout, balanced
from globalmode.sbp import broadcast, split
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import Bits, TensorSpec, make_spec
from globalmode.tensor.strides import Ints


@dataclass(frozen=True, eq=False, slots=True)
class ViewGeometry:
    """A view's spec and offset, and the strides and offset of its piece within the base's piece.

    A view that no sharding can express is *indirect*: it is broadcast, and a copy of the base's values.
    """

    spec: TensorSpec
    offset: int
    is_direct: bool
    piece_stride: Ints = ()
    piece_offset: int = 0


class _BaseSplit(NamedTuple):
    """One split of the base, in bytes: the length of a period, and each piece's bounds within it."""

    axes: Ints
    period: int
    bounds: Ints

    @property
    def sizes(self) -> Ints:
        return tuple(stop - begin for begin, stop in pairwise(self.bounds))


class _ViewSplit(NamedTuple):
    """How one split of the base divides the view. `dim` is None if one piece, `owner`, holds it all."""

    dim: int | None
    extents: Ints = ()
    cycles: int = 1
    owner: int = 0


@lru_cache(maxsize=4096)
def locate(
    base: TensorSpec, shape: Ints, stride: Ints, offset: int, dtype: torch.dtype, bits: Bits
) -> ViewGeometry:
    """The geometry of a view. `stride` and `offset` count elements of `dtype`."""
    if (shape, stride, offset, dtype, bits) == (base.layout.shape, base.stride, 0, base.dtype, base.bits):
        return ViewGeometry(base, 0, True, base.piece_stride, 0)
    found = _empty(base, shape) if 0 in shape else _place(base, shape, stride, offset, dtype.itemsize)
    if found is None or (base.layout.is_partial and dtype != base.dtype):
        whole = Sharding(Layout.whole(base.layout.placement, shape))
        return ViewGeometry(make_spec(whole, dtype, stride, bits=bits), offset, is_direct=False)
    sharding, lopsided, piece_stride, piece_offset = found
    sharding = sharding.stored(base.sharding.is_stored)
    return ViewGeometry(
        make_spec(sharding, dtype, stride, lopsided, bits), offset, True, piece_stride, piece_offset
    )


def _empty(base: TensorSpec, shape: Ints) -> tuple[Sharding, bool, Ints, int]:
    """A view with no elements keeps the base's splits where they still fit, and is otherwise broadcast."""
    layout = base.layout
    kept = {
        dim: extents if shape[dim] else (0,) * len(extents)
        for dim, extents in layout.cuts.items()
        if dim < len(shape)
        and (shape[dim] == 0 or (shape[dim] == layout.shape[dim] and base.sharding.cycles == 1))
    }
    sbp = [entry if entry.dim is None or entry.dim in kept else broadcast for entry in layout.sbp]
    return Sharding(Layout.of(layout.placement, sbp, shape, kept)), False, (), 0


def _place(
    base: TensorSpec, shape: Ints, stride: Ints, offset: int, width: int
) -> tuple[Sharding, bool, Ints, int] | None:
    layout = base.layout
    byte_strides = tuple(pitch * width for pitch in stride)
    cuts = sorted((_cut(base, dim) for dim in layout.cuts), key=lambda cut: -cut.period)

    def divided(cuts: list[_BaseSplit]) -> dict[int, _ViewSplit] | None:
        found = [_divide(cut, shape, byte_strides, offset * width, width) for cut in cuts]
        return _assign_dims(found, cuts, shape, byte_strides)

    if base.sharding.cycles == 1 and (readings := _as_two_and_as_one(cuts, layout.placement.shape)):
        two, one = readings
        rows = divided(two)
        cuts = two if (rows and _are_samples_and_parts(rows, shape)) or not divided(one) else one
    if (rows := divided(cuts)) is None:
        return None
    dims = {axis: dim for cut, dim in zip(cuts, rows) for axis in cut.axes}
    sbp = [split(dims[axis]) if axis in dims else entry for axis, entry in enumerate(layout.sbp)]
    view = Layout.of(layout.placement, sbp, shape, {dim: found.extents for dim, found in rows.items()})
    cycles = max((found.cycles for found in rows.values()), default=1)
    if cycles > 1 and len(cuts) > 1:
        return None
    lopsided = any(_is_lopsided(base, cut, view, dim) for cut, dim in zip(cuts, rows))

    coordinate = layout.placement.coordinate(world.rank())
    if coordinate is None or 0 in view.piece_shape(world.rank()):
        return Sharding(view, cycles), lopsided, (), 0
    indices = [view.piece_index(dim, coordinate) for dim in rows]
    start = offset * width + sum(
        view.starts[dim][i] // cycles * byte_strides[dim] for dim, i in zip(rows, indices)
    )
    for cut, index in zip(cuts, indices):  # squeeze out the other ranks' bytes, outermost split first
        own = cut.bounds[index + 1] - cut.bounds[index]
        if own != cut.period:
            start = start // cut.period * own + start % cut.period - cut.bounds[index]
            byte_strides = tuple(
                pitch if pitch % cut.period else pitch // cut.period * own for pitch in byte_strides
            )
    return Sharding(view, cycles), lopsided, tuple(pitch // width for pitch in byte_strides), start // width


def _cut(base: TensorSpec, dim: int) -> _BaseSplit:
    row = max(base.stride[dim], 1) * base.dtype.itemsize
    bounds = tuple(start // base.sharding.cycles * row for start in base.layout.starts[dim])
    return _BaseSplit(base.layout.axes(dim), bounds[-1], bounds)


def _as_two_and_as_one(
    cuts: list[_BaseSplit], grid: Ints
) -> tuple[list[_BaseSplit], list[_BaseSplit]] | None:
    """Both readings of memory in which each row of a grid has one sample, and all samples are cut alike.

    [samples, tokens] with one axis along each is the same as [samples * tokens] with both axes along that,
    and `linear` goes from one to the other. Ranks may differ in which of the two they have as the base.
    """
    if len(grid) != 2 or 1 in grid or [axis for cut in cuts for axis in cut.axes] != [0, 1]:
        return None
    samples, parts = grid
    inner = _BaseSplit((1,), cuts[-1].bounds[parts], cuts[-1].bounds[: parts + 1])
    outer = _BaseSplit((0,), samples * inner.period, tuple(at * inner.period for at in range(samples + 1)))
    both = _BaseSplit((0, 1), outer.period, tuple(accumulate(inner.sizes * samples, initial=0)))
    is_cut = max(inner.sizes) < inner.period
    return ([outer, inner], [both]) if is_cut and cuts in ([outer, inner], [both]) else None


def _are_samples_and_parts(rows: dict[int, _ViewSplit], shape: Ints) -> bool:
    """Whether both dimensions are really cut, or the first is what is left of the samples."""
    (samples, outer), (parts, inner) = rows.items()
    is_one_sample = shape[samples] == 1 and samples < parts
    return max(inner.extents) < shape[parts] and (max(outer.extents) < shape[samples] or is_one_sample)


def _divide(cut: _BaseSplit, shape: Ints, byte_strides: Ints, start: int, width: int) -> _ViewSplit | None:
    """How the cut divides the view, or None if it passes through a row. All lengths are in bytes."""
    sizes = cut.sizes
    if cut.period in sizes:
        return _ViewSplit(None, owner=sizes.index(cut.period))
    inner = [dim for dim, size in enumerate(shape) if size > 1 and byte_strides[dim] % cut.period]
    phase = start % cut.period
    end = phase + width + sum((shape[dim] - 1) * byte_strides[dim] for dim in inner)
    owner = bisect_right(cut.bounds, phase) - 1
    if end <= cut.bounds[owner + 1]:
        return _ViewSplit(None, owner=owner)
    if not inner or any(bound % width for bound in cut.bounds):
        return None
    dim = max(inner, key=byte_strides.__getitem__)
    size, pitch = shape[dim], byte_strides[dim]
    first_end = end - (size - 1) * pitch
    if end <= cut.period:
        firsts = [min(max(-((phase - bound) // pitch), 0), size) for bound in cut.bounds]
        if any(first and first_end + (first - 1) * pitch > bound for first, bound in zip(firsts, cut.bounds)):
            return None
        return _ViewSplit(dim, tuple(stop - begin for begin, stop in pairwise(firsts)))
    if first_end > pitch or any(bound % pitch for bound in cut.bounds) or size * pitch % cut.period:
        return None
    cycles = size * pitch // cut.period
    return _ViewSplit(dim, tuple(own // pitch * cycles for own in sizes), cycles)


def _assign_dims(
    found: list[_ViewSplit | None], cuts: list[_BaseSplit], shape: Ints, byte_strides: Ints
) -> dict[int, _ViewSplit] | None:
    """A view dimension of its own for each cut, in the order of the cuts."""
    taken = {rows.dim for rows in found if rows is not None}
    # A view that lies within one piece counts as split on any unused dimension, with the other pieces empty.
    # Prefer a dimension of size 1, which is probably the batch, and then the outermost. It is not the batch
    # if it lies inside an earlier dimension, as the one channel of `images[4:8]` does. A base that is
    # all on one rank has no period to tell that by.
    period = min((cut.period for cut in cuts if len(set(cut.bounds)) > 2), default=1)

    def is_one_sample(dim: int) -> bool:
        earlier = [pitch for size, pitch in zip(shape[:dim], byte_strides) if size > 1 and pitch % period]
        return shape[dim] == 1 and all(pitch < byte_strides[dim] for pitch in earlier)

    spare = sorted(
        set(range(len(shape))) - taken,
        key=lambda dim: (0, dim) if is_one_sample(dim) else (1 + (shape[dim] == 1), -byte_strides[dim]),
    )
    result: dict[int, _ViewSplit] = {}
    for cut, rows in zip(cuts, found):
        if rows is None or rows.dim in result or (rows.dim is None and not spare):
            return None
        if rows.dim is None:
            dim = spare.pop(0)
            result[dim] = _ViewSplit(
                dim, tuple(shape[dim] * (i == rows.owner) for i in range(len(cut.bounds) - 1))
            )
        else:
            result[rows.dim] = rows
    return result


def _is_lopsided(base: TensorSpec, cut: _BaseSplit, view: Layout, dim: int) -> bool:
    if _is_cut_alike(cut.sizes, view.cuts[dim]):
        return bool(base.lopsided)
    return view.cuts[dim] != balanced(
        view.shape[dim], *(view.placement.shape[axis] for axis in view.axes(dim))
    )


def _is_cut_alike(one: Ints, other: Ints) -> bool:
    """Whether each rank has the same share of both."""
    total, other_total = sum(one), sum(other)
    return all(first * other_total == second * total for first, second in zip(one, other))


@lru_cache(maxsize=4096)
def with_samples_of(source: TensorSpec | None, geometry: ViewGeometry) -> ViewGeometry:
    """Count a lopsided view's rows per sample from the tensor that it was taken of. Without one, it is 1.

    The base cannot tell: its shape may differ between ranks, if only some had a call cached.
    """
    spec = geometry.spec
    lopsided = None if source is None else _rows_per_sample(source, spec)
    lopsided = min(spec.lopsided, 1) if lopsided is None else lopsided
    if lopsided == spec.lopsided:
        return geometry
    return replace(geometry, spec=make_spec(spec.sharding, spec.dtype, spec.stride, lopsided, spec.bits))


def _rows_per_sample(source: TensorSpec, view: TensorSpec) -> int | None:
    """`view.lopsided`, if the view has just the samples of its source."""
    if len(source.layout.cuts) != 1 or len(view.layout.cuts) != 1 or not source.shape.numel():
        return None
    (source_dim,), (dim,) = source.layout.cuts, view.layout.cuts
    if source.shape[source_dim] == 1 and source.shape[:source_dim].numel() > 1:  # It may be a channel.
        return None
    is_reshape = view.shape.numel() == source.shape.numel()
    is_part = view.shape.numel() < source.shape.numel() and source.lopsided and view.lopsided
    if not (is_reshape or is_part) or not _is_cut_alike(
        source.layout.cuts[source_dim], view.layout.cuts[dim]
    ):
        return None
    rows, rest = divmod(source.lopsided * view.shape[dim], source.shape[source_dim])
    return 1 if rest else rows

"""Where a view lies among the pieces of the tensor that owns the memory.

Every view op comes down to a shape, strides and an offset in its root's memory, so one piece of
geometry serves them all. Along each split, that memory is a run of equal *periods*, each cut among the
ranks at the same bytes. A view is split too if those cuts fall between the rows of one of its dimensions.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch

from globalmode.comm import world
from globalmode.layouts import Layout, balanced
from globalmode.sbp import broadcast, split
from globalmode.tensor.form import Bits, Form, form_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.strides import Ints


@dataclass(frozen=True, eq=False, slots=True)
class Window:
    """A view's form and offset, and the strides and offset of its piece within the root's piece.

    A view that no sharding can express is *indirect*: it is broadcast, and a copy of the root's values.
    """

    form: Form
    offset: int
    is_direct: bool
    piece_stride: Ints = ()
    piece_offset: int = 0


class _Cut(NamedTuple):
    """One split of the root, in bytes: the length of a period, and each piece's bounds within it."""

    dim: int
    period: int
    bounds: Ints


class _Rows(NamedTuple):
    """How one split of the root divides the view. `dim` is None if one piece, `owner`, holds it all."""

    dim: int | None
    extents: Ints = ()
    cycles: int = 1
    owner: int = 0


@lru_cache(maxsize=4096)
def locate(root: Form, shape: Ints, stride: Ints, offset: int, dtype: torch.dtype, bits: Bits) -> Window:
    """The window of a view. `stride` and `offset` count elements of `dtype`."""
    if (shape, stride, offset, dtype, bits) == (root.layout.shape, root.stride, 0, root.dtype, root.bits):
        return Window(root, 0, True, root.piece_stride, 0)
    found = _empty(root, shape) if 0 in shape else _place(root, shape, stride, offset, dtype.itemsize)
    if found is None or (root.layout.is_partial and dtype != root.dtype):
        whole = Sharding(Layout.whole(root.layout.placement, shape))
        return Window(form_of(whole, dtype, stride, bits=bits), offset, is_direct=False)
    sharding, lopsided, piece_stride, piece_offset = found
    return Window(form_of(sharding, dtype, stride, lopsided, bits), offset, True, piece_stride, piece_offset)


def _empty(root: Form, shape: Ints) -> tuple[Sharding, bool, Ints, int]:
    """A view with no elements keeps the root's splits where they still fit, and is otherwise broadcast."""
    layout = root.layout
    kept = {
        dim: extents if shape[dim] else (0,) * len(extents)
        for dim, extents in layout.cuts.items()
        if dim < len(shape)
        and (shape[dim] == 0 or (shape[dim] == layout.shape[dim] and root.sharding.cycles == 1))
    }
    sbp = [entry if entry.dim is None or entry.dim in kept else broadcast for entry in layout.sbp]
    return Sharding(Layout.of(layout.placement, sbp, shape, kept)), False, (), 0


def _place(
    root: Form, shape: Ints, stride: Ints, offset: int, width: int
) -> tuple[Sharding, bool, Ints, int] | None:
    layout = root.layout
    steps = tuple(step * width for step in stride)
    cuts = sorted((_cut(root, dim) for dim in layout.cuts), key=lambda cut: -cut.period)
    rows = _assign_dims(
        [_divide(cut, shape, steps, offset * width, width) for cut in cuts], cuts, shape, steps
    )
    if rows is None:
        return None
    dims = {cut.dim: dim for cut, dim in zip(cuts, rows)}
    sbp = [entry if entry.dim is None else split(dims[entry.dim]) for entry in layout.sbp]
    view = Layout.of(layout.placement, sbp, shape, {dim: found.extents for dim, found in rows.items()})
    cycles = max((found.cycles for found in rows.values()), default=1)
    if cycles > 1 and len(cuts) > 1:
        return None
    lopsided = any(_is_lopsided(root, dim, view, dims[dim]) for dim in dims)

    coordinate = layout.placement.coordinate(world.rank())
    if coordinate is None or 0 in view.piece_shape(world.rank()):
        return Sharding(view, cycles), lopsided, (), 0
    indices = [layout.piece_index(cut.dim, coordinate) for cut in cuts]
    start = offset * width + sum(view.starts[dim][i] // cycles * steps[dim] for dim, i in zip(rows, indices))
    for cut, index in zip(cuts, indices):  # squeeze out the other ranks' bytes, outermost split first
        own = cut.bounds[index + 1] - cut.bounds[index]
        if own != cut.period:
            start = start // cut.period * own + start % cut.period - cut.bounds[index]
            steps = tuple(step if step % cut.period else step // cut.period * own for step in steps)
    return Sharding(view, cycles), lopsided, tuple(step // width for step in steps), start // width


def _cut(root: Form, dim: int) -> _Cut:
    row = max(root.stride[dim], 1) * root.dtype.itemsize
    bounds = tuple(start // root.sharding.cycles * row for start in root.layout.starts[dim])
    return _Cut(dim, bounds[-1], bounds)


def _divide(cut: _Cut, shape: Ints, steps: Ints, start: int, width: int) -> _Rows | None:
    """How the cut divides the view, or None if it passes through a row. All lengths are in bytes."""
    sizes = [stop - begin for begin, stop in pairwise(cut.bounds)]
    if cut.period in sizes:
        return _Rows(None, owner=sizes.index(cut.period))
    inner = [dim for dim, size in enumerate(shape) if size > 1 and steps[dim] % cut.period]
    phase = start % cut.period
    end = phase + width + sum((shape[dim] - 1) * steps[dim] for dim in inner)
    owner = bisect_right(cut.bounds, phase) - 1
    if end <= cut.bounds[owner + 1]:
        return _Rows(None, owner=owner)
    if not inner or any(bound % width for bound in cut.bounds):
        return None
    dim = max(inner, key=steps.__getitem__)
    size, step = shape[dim], steps[dim]
    first_end = end - (size - 1) * step
    if end <= cut.period:
        firsts = [min(max(-((phase - bound) // step), 0), size) for bound in cut.bounds]
        if any(first and first_end + (first - 1) * step > bound for first, bound in zip(firsts, cut.bounds)):
            return None
        return _Rows(dim, tuple(stop - begin for begin, stop in pairwise(firsts)))
    if first_end > step or any(bound % step for bound in cut.bounds) or size * step % cut.period:
        return None
    cycles = size * step // cut.period
    return _Rows(dim, tuple(own // step * cycles for own in sizes), cycles)


def _assign_dims(
    found: list[_Rows | None], cuts: list[_Cut], shape: Ints, steps: Ints
) -> dict[int, _Rows] | None:
    """A view dimension of its own for each cut, in the order of the cuts."""
    taken = {rows.dim for rows in found if rows is not None}
    # A view that one piece holds can be called split on any dimension. Most likely it is a batch of one.
    spare = sorted(
        set(range(len(shape))) - taken, key=lambda dim: (1, -steps[dim]) if shape[dim] > 1 else (0, dim)
    )
    result: dict[int, _Rows] = {}
    for cut, rows in zip(cuts, found):
        if rows is None or rows.dim in result or (rows.dim is None and not spare):
            return None
        if rows.dim is None:
            dim = spare.pop(0)
            result[dim] = _Rows(
                dim, tuple(shape[dim] * (i == rows.owner) for i in range(len(cut.bounds) - 1))
            )
        else:
            result[rows.dim] = rows
    return result


def _is_lopsided(root: Form, root_dim: int, view: Layout, dim: int) -> bool:
    extents, size = view.cuts[dim], view.shape[dim]
    if all(own * root.shape[root_dim] == had * size for own, had in zip(extents, root.layout.cuts[root_dim])):
        return root.lopsided
    return extents != balanced(size, *(view.placement.shape[axis] for axis in view.axes(dim)))

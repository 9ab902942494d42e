"""A whole shape, a placement, an sbp per axis, and where each split cuts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from globalmode.errors import LayoutError
from globalmode.layouts.placement import Placement
from globalmode.sbp import Sbp, broadcast, split

Region = tuple[tuple[int, int], ...]
"""A (start, stop) for each dimension."""


def balanced(size: int, *parts: int) -> tuple[int, ...]:
    """Extents as `torch.tensor_split` cuts them; with several `parts`, each piece is cut again.

    >>> balanced(5, 2), balanced(5, 2, 2)
    ((3, 2), (2, 1, 1, 1))
    """
    extents: tuple[int, ...] = (size,)
    for n in parts:
        extents = tuple(extent // n + (i < extent % n) for extent in extents for i in range(n))
    return extents


def sbp_tuple(sbp: object, placement: Placement) -> tuple[Sbp, ...]:
    """A user's sbp argument as one entry per placement axis."""
    entries = tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,)
    for entry in entries:
        if entry is split:
            raise LayoutError("sbp.split needs a dimension. Write sbp.split(0) for the batch.")
        if not isinstance(entry, Sbp):
            raise LayoutError(
                f"{entry!r} is not an sbp. Use sbp.split(dim), sbp.broadcast or sbp.partial_sum."
            )
    if len(entries) == 1 and placement.is_regrouped:
        return entries * placement.ndim
    if len(entries) != placement.ndim:
        example = ", ".join(["sbp.split(0)"] + ["sbp.broadcast"] * (placement.ndim - 1))
        raise LayoutError(
            f"sbp {entries} has {len(entries)} entries, but {placement} has {placement.ndim} "
            f"{'axis' if placement.ndim == 1 else 'axes'}. Give one sbp per axis, such as ({example},)."
        )
    return entries


@dataclass(frozen=True)
class Layout:
    """Where every element of a tensor lives. Build one with `Layout.of`.

    `extents[dim]` is None for a dimension that no axis splits. Otherwise it lists the length of each
    piece, row-major over the axes that split that dimension. Extents may be uneven or zero.

    >>> Layout.of(Placement("cpu", [0, 1]), [split(0)], (3, 4)).region(1)
    ((2, 3), (0, 4))
    """

    placement: Placement
    sbp: tuple[Sbp, ...]
    shape: tuple[int, ...]
    extents: tuple[tuple[int, ...] | None, ...]

    @staticmethod
    def of(
        placement: Placement,
        sbp: Sequence[Sbp],
        shape: Sequence[int],
        extents: Mapping[int, Sequence[int]] | None = None,
    ) -> "Layout":
        """A checked layout. A split dimension that `extents` does not list is cut evenly."""
        shape = tuple(shape)
        entries = tuple(_fitted(entry, shape) for entry in sbp_tuple(sbp, placement))
        cuts: list[tuple[int, ...] | None] = []
        for dim, size in enumerate(shape):
            parts = [n for n, entry in zip(placement.shape, entries) if entry.dim == dim]
            if not parts:
                cuts.append(None)
            elif extents is None or dim not in extents:
                cuts.append(balanced(size, *parts))
            elif len(extents[dim]) == math.prod(parts) and sum(extents[dim]) == size:
                cuts.append(tuple(extents[dim]))
            else:
                raise LayoutError(f"extents {extents[dim]} do not cut {size} into {math.prod(parts)} pieces.")
        return Layout(placement, entries, shape, tuple(cuts))

    @staticmethod
    def whole(placement: Placement, shape: Sequence[int]) -> "Layout":
        """Broadcast along every axis."""
        return Layout(placement, (broadcast,) * placement.ndim, tuple(shape), (None,) * len(shape))

    @cached_property
    def is_broadcast(self) -> bool:
        return all(entry.kind == "broadcast" for entry in self.sbp)

    @cached_property
    def is_partial(self) -> bool:
        return any(entry.kind == "partial_sum" for entry in self.sbp)

    @cached_property
    def cuts(self) -> dict[int, tuple[int, ...]]:
        """The extents of each split dimension."""
        return {dim: extents for dim, extents in enumerate(self.extents) if extents is not None}

    @cached_property
    def starts(self) -> dict[int, tuple[int, ...]]:
        """For each split dimension, where each piece starts, and then the dimension's size."""
        return {dim: tuple(accumulate(extents, initial=0)) for dim, extents in self.cuts.items()}

    def axes(self, dim: int) -> tuple[int, ...]:
        """The placement axes that split `dim`."""
        return tuple(axis for axis, entry in enumerate(self.sbp) if entry.dim == dim)

    def piece_index(self, dim: int, coordinate: Sequence[int]) -> int:
        """Which of `extents[dim]` belongs to the rank at `coordinate`."""
        index = 0
        for axis in self.axes(dim):
            index = index * self.placement.shape[axis] + coordinate[axis]
        return index

    def region(self, rank: int) -> Region | None:
        """The part of the whole tensor that `rank` holds, or None outside the placement."""
        coordinate = self.placement.coordinate(rank)
        if coordinate is None:
            return None
        region = [(0, size) for size in self.shape]
        for dim, starts in self.starts.items():
            index = self.piece_index(dim, coordinate)
            region[dim] = starts[index], starts[index + 1]
        return tuple(region)

    box = region  # its released name

    def piece_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of the rank's piece. Outside the placement it is (0,)."""
        region = self.region(rank)
        return (0,) if region is None else tuple(stop - start for start, stop in region)

    def on(self, device_type: str) -> "Layout":
        """The same cuts and ranks on another type of device."""
        if device_type == self.placement.type:
            return self
        return Layout(self.placement.with_type(device_type), self.sbp, self.shape, self.extents)

    def moved_to(self, placement: Placement) -> "Layout":
        """The like layout on other ranks: summed, and cut evenly along the same dimensions.

        With another number of axes, all of them cut the first split dimension. But where these ranks are
        viewed as samples x parts, each row of the grid gets its sample. On the way back, parts stay cut.
        """
        sbp = [broadcast if entry.dim is None else entry for entry in self.sbp]
        axes = (len(sbp), placement.ndim) if self.cuts and placement.flat == self.placement.flat else None
        if axes == (1, 2) and self.shape[0] == placement.shape[0]:
            sbp = [split(0), broadcast if 0 in self.cuts else sbp[0]]
        elif axes == (2, 1) and self.shape[0] <= self.placement.shape[0]:
            sbp = [split(max(self.cuts))]
        elif placement.ndim != len(sbp):
            sbp = [split(min(self.cuts)) if self.cuts else broadcast] * placement.ndim
        return Layout.of(placement, sbp, self.shape)

    @cached_property
    def _hash(self) -> int:
        return hash((self.placement, self.sbp, self.shape, self.extents))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        # The cached hash covers strings, which hash differently in another process.
        return Layout, (self.placement, self.sbp, self.shape, self.extents)

    def __str__(self) -> str:
        sbp = self.sbp[0] if len(self.sbp) == 1 else self.sbp
        return f"{list(self.shape)} {sbp} on {self.placement.type} ranks {self.placement.ranks}"


def _fitted(entry: Sbp, shape: tuple[int, ...]) -> Sbp:
    if entry.kind == "auto":
        raise LayoutError(
            "sbp.auto is for global_mode(), not for a tensor. "
            "Use sbp.split(dim), sbp.broadcast or sbp.partial_sum."
        )
    if entry.dim is None:
        return entry
    if not -len(shape) <= entry.dim < len(shape):
        raise LayoutError(
            f"sbp {entry} does not fit a tensor of shape {list(shape)}, which has {len(shape)} dimensions. "
            "Split a dimension that exists, or use sbp.broadcast."
        )
    return entry if entry.dim >= 0 else split(entry.dim + len(shape))

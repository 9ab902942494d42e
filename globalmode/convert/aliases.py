"""Finding the tensors of a module that share memory, so that they can be converted as one."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from globalmode.dispatch import GlobalTensor
from globalmode.tensor import strides
from globalmode.tensor.metadata import storage_key
from globalmode.tensor.strides import Ints


class Geometry(NamedTuple):
    """The arguments of `as_strided`."""

    shape: Ints
    stride: Ints
    offset: int

    @property
    def end(self) -> int:
        return self.offset + strides.span(self.shape, self.stride)


class Aliases(NamedTuple):
    """Tensors that overlap, by position, as views of one dense `base`."""

    base: Geometry
    views: dict[int, Geometry]
    is_member: bool
    """Whether the base is one of the tensors. If none covers the others, it is their flat memory."""


def find(tensors: Mapping[int, Tensor]) -> list[Aliases]:
    """The groups of tensors that have elements in common. Neighbours in one file or buffer have none."""
    memories: dict[Any, dict[int, Geometry]] = defaultdict(dict)
    for position, tensor in tensors.items():
        memory = storage_key(tensor) if isinstance(tensor, GlobalTensor) else tensor.untyped_storage()
        if tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            geometry = Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            memories[memory, tensor.dtype][position] = geometry
    return [_as_views(group) for members in memories.values() for group in _overlapping(members)]


def _overlapping(members: dict[int, Geometry]) -> list[dict[int, Geometry]]:
    groups: dict[int, list[int]] = {}
    in_reach: list[int] = []
    for position in sorted(members, key=lambda position: members[position].offset):
        own = members[position]
        in_reach = [other for other in in_reach if members[other].end > own.offset]
        met = [other for other in in_reach if np.shares_memory(_outline(own), _outline(members[other]))]
        group = sorted({position, *(member for other in met for member in groups[other])})
        groups |= dict.fromkeys(group, group)
        in_reach.append(position)
    return [
        {p: members[p] for p in group} for first, group in groups.items() if group[0] == first and group[1:]
    ]


_BYTE = np.empty(1, np.uint8)


def _outline(geometry: Geometry) -> Any:
    """An array with this geometry, for NumPy to reason about its addresses. It must never be read."""
    start = as_strided(_BYTE, (geometry.offset + 1,), (1,))[geometry.offset :]
    return as_strided(start, geometry.shape, geometry.stride)


def _as_views(group: dict[int, Geometry]) -> Aliases:
    start, end = min(g.offset for g in group.values()), max(g.end for g in group.values())
    covers = [g for g in group.values() if (g.offset, g.end) == (start, end) and strides.is_dense(*g[:2])]
    flat = Geometry((end - start,), (1,), start)
    base = max(covers, key=lambda g: g.stride == strides.contiguous(g.shape), default=flat)
    views = {position: g._replace(offset=g.offset - start) for position, g in group.items()}
    return Aliases(base, views, bool(covers))

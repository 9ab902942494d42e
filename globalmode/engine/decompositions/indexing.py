"""Indexing into a split dimension, and masks. Each rank picks from the rows that it holds.

Where the picks come in the order of the ranks, as with a mask, `x[arange(b), i]` or the reordering of beams,
no element of `x` travels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.engine.decompositions.helpers import Rows, are_dense, assembled, is_cut, sharding_of
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.rules.factors import tensors
from globalmode.rules.indexing import Subscript, is_mask
from globalmode.tensor import lookups, strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import mark_written, piece_of, whole_of

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


@dataclass(frozen=True)
class _Picks:
    """`x[indices]` as a pick by each rank from its own piece."""

    dim: int  # of x, which `source` cuts
    source: Rows
    result_dim: int
    result: Rows
    shape: list[int]
    indices: Indices  # this rank's


def _by_mask(x: Tensor, indices: Indices) -> _Picks | None:
    (mask,) = tensors(indices)
    dim = next(at for at, index in enumerate(indices) if index is not None)
    masked = range(dim, dim + mask.ndim)
    if not mask.ndim or x.shape[dim : dim + mask.ndim] != mask.shape:
        return None
    if is_cut(x, masked):
        source = Rows.of(x, dim)
    elif is_cut(mask) and not is_cut(x):
        source = Rows.of(mask, 0)
    else:
        return None
    own = source.piece(mask, 0)
    result = _counted(source, mask, own)
    return _Picks(
        dim, source, dim, result, [*x.shape[:dim], result.size, *x.shape[masked.stop :]], [*[None] * dim, own]
    )


def _counted(rows: Rows, mask: Tensor, own: Tensor) -> Rows:
    """The cut of the elements that a mask selects. If every rank has all of the mask, nothing is sent."""
    is_spread = isinstance(mask, GlobalTensor) and not mask.global_layout.is_broadcast
    # Every mask is used again by the backward pass, which is no sign that more reads will follow.
    if is_spread and (_torch.in_backward() or not lookups.count_as_read(mask)):
        return rows.counted(int(own.count_nonzero()))
    return rows.recut(
        torch.stack([part.count_nonzero() for part in whole_of(mask).split(rows.extents)]).tolist()
    )


def _owners(rows: Rows, positions: Tensor) -> Tensor:
    return torch.bucketize(positions, torch.tensor(rows.starts[1:]), right=True)


def _positions(index: Tensor, size: int) -> Tensor | None:
    """An index as a vector on the host, counting from the front; None if it is out of range."""
    positions = whole_of(index).reshape(-1).to("cpu", torch.int64)
    return positions % size if bool(((positions >= -size) & (positions < size)).all()) else None


def _by_index(x: Tensor, indices: Indices) -> _Picks | None:
    """None unless the index into the split dimension varies along one dimension, in the ranks' order."""
    dim = _indexed_cut(x, indices)
    if dim is None:
        return None
    index, source = indices[dim], Rows.of(x, dim)
    assert index is not None
    picks = torch.broadcast_shapes(*(other.shape for other in tensors(indices)))
    if not picks or not picks.numel() or index.numel() != max(index.shape, default=1):
        return None
    at = len(picks) - index.ndim + index.shape.index(index.numel()) if index.numel() > 1 else 0
    positions = _positions(index, x.shape[dim])
    if positions is None or bool((_owners(source, positions).diff() < 0).any()):
        return None
    positions = positions.expand(picks[at])
    result = source.recut(
        _owners(source, positions.contiguous()).bincount(minlength=len(source.extents)).tolist()
    )
    own = [
        None if i is None or d == dim else result.piece(i, at - len(picks) + i.ndim)
        for d, i in enumerate(indices)
    ]
    rows = (positions[result.start : result.stop] - source.start).to(index.device)
    own[dim] = rows.view([len(rows) if d == at else 1 for d in range(len(picks))])
    subscript = Subscript.of(x, indices, split_picks=True)
    sizes = dict(zip(subscript.source, x.shape)) | dict(zip(subscript.picks, picks))
    shape = [sizes[name] for name in subscript.result]
    return _Picks(dim, source, subscript.result.index(subscript.picks[at]), result, shape, own)


def _indexed_cut(x: Tensor, indices: Indices) -> int | None:
    """The one split dimension of `x`, if an integer index goes into it."""
    if not is_cut(x) or any(index.dtype not in (torch.int32, torch.int64) for index in tensors(indices)):
        return None
    dim, *others = sharding_of(x).layout.cuts
    return dim if not others and dim < len(indices) <= x.ndim and indices[dim] is not None else None


def _picks(x: Tensor, indices: Indices) -> _Picks | None:
    given = tensors(indices)
    if not given or not are_dense(x, *given):
        return None
    if len(given) == 1 and is_mask(given[0]):
        return _by_mask(x, indices)
    try:
        torch.broadcast_shapes(*(index.shape for index in given))
    except RuntimeError:
        return None
    return _by_index(x, indices)


def _stride(x: Tensor, indices: Indices, shape: Sequence[int]) -> Sequence[int] | None:
    """The strides of `x[indices]` in one process, from the same op on at most two of each dimension."""
    if all(tensor.is_contiguous() for tensor in tensors(x, indices)):
        return None

    def miniature(tensor: Tensor) -> Tensor:
        small = [min(size, 2) for size in tensor.shape]
        stride = strides.resized(tensor.shape, strides.dense(tensor.shape, tensor.stride()), small)
        return torch.empty_strided(small, stride, dtype=tensor.dtype).fill_(is_mask(tensor))

    sample = aten.index.Tensor(
        miniature(x), [None if index is None else miniature(index) for index in indices]
    )
    return strides.dense(shape, strides.resized(sample.shape, sample.stride(), shape))


@decomposes("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Any:
    if _is_better_whole(x, indices):
        return NotImplemented
    return lookups.look_up(x, aten.index.Tensor, (x, indices), lambda: _picked(x, indices))


def _is_better_whole(x: Tensor, indices: Indices) -> bool:
    """Whether to gather a table once, rather than the split indices into it at each call."""
    return any(map(is_cut, indices)) and not any(map(is_mask, indices)) and lookups.count_as_read(x)


def _picked(x: Tensor, indices: Indices) -> Any:
    picks = _picks(x, indices)
    if picks is not None:
        piece = picks.source.piece(x, picks.dim)
        return assembled(
            aten.index.Tensor(piece, picks.indices) if picks.result else None,
            picks.result.sharding(picks.shape, picks.result_dim),
            x.dtype,
            _stride(x, indices, picks.shape),
            picks.result.is_lopsided(picks.source),
        )
    if any(map(is_mask, indices)):
        return _with_integers(x, indices)
    return _shuffled(x, indices)


def _with_integers(x: Tensor, indices: Indices) -> Any:
    """Masks become the positions that they select, for which there is a rule."""
    integers: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            integers.append(index)
        elif index.ndim and index.shape == x.shape[len(integers) : len(integers) + index.ndim]:
            integers += whole_of(index).nonzero().unbind(1)
        else:
            return NotImplemented
    return aten.index.Tensor(x, integers)


def _shuffled(x: Tensor, indices: Indices) -> Any:
    """Picks in any order: each picked row is gathered once, and the result is split evenly."""
    dim, given = _indexed_cut(x, indices), tensors(indices)
    if dim is None or len(given) != 1 or given[0].ndim != 1 or len(given[0]) < 2:
        return NotImplemented
    source, positions = Rows.of(x, dim), _positions(given[0], x.shape[dim])
    if positions is None:
        return NotImplemented
    shape = [*x.shape[:dim], len(positions), *x.shape[dim + 1 :]]
    stride, result = _stride(x, indices, shape), source.evened(len(positions))
    used, places = positions.unique(return_inverse=True)
    pool = source.piece(index(x, [*[None] * dim, used]), None)
    own = pool.index_select(dim, places[result.start : result.stop].to(pool.device)) if result else None
    return assembled(own, result.sharding(shape, dim), x.dtype, stride)


@decomposes("index_select.default")
def index_select(x: Tensor, dim: int, positions: Tensor) -> Any:
    if (
        not -x.ndim <= dim < x.ndim
        or not is_cut(x, [dim % x.ndim])
        or positions.ndim != 1
        or is_mask(positions)
        or _is_better_whole(x, [positions])
    ):
        return NotImplemented
    positions = whole_of(positions)
    if bool((positions < 0).any()):  # Unlike a subscript, this op refuses them.
        return NotImplemented
    result = index(x, [*[None] * (dim % x.ndim), positions])
    return result if result is NotImplemented else result.contiguous()


def _targets(x: Tensor, indices: Indices, values: Tensor) -> _Picks | None:
    """The picks that `x[indices] = values` writes to, if the values fit them."""
    picks = _picks(x, indices) if are_dense(values) and values.dtype == x.dtype else None
    if picks is None or values.ndim > len(picks.shape):
        return None
    sizes = zip(reversed(values.shape), reversed(picks.shape))
    return picks if all(size in (1, needed) for size, needed in sizes) else None


def _put(piece: Tensor, picks: _Picks, values: Tensor, accumulate: bool) -> Tensor:
    own = picks.result.piece(values, picks.result_dim - len(picks.shape) + values.ndim)
    if picks.result:
        aten.index_put_.default(piece, picks.indices, own, accumulate)
    return piece


@decomposes("index_put_.default _index_put_impl_")
def index_put_(x: Tensor, indices: Indices, values: Tensor, accumulate: bool, *_: Any) -> Any:
    if not isinstance(x, GlobalTensor) or not is_cut(x) or x.global_layout.is_partial:
        return NotImplemented
    picks = _targets(x, indices, values)
    if picks is None or spec_of(x).sharding != picks.source.sharding(x.shape, picks.dim):
        return NotImplemented
    _put(piece_of(x), picks, values, accumulate)
    mark_written(x)
    return x


@decomposes("index_put.default")
def index_gradient(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Any:
    """A subscript's gradient goes back to the ranks that the picks came from.

    Elsewhere `index_put` follows the rule of the scatter family, whose indexed dimension is whole.
    """
    picks = _targets(x, indices, values) if _torch.in_backward() else None
    if picks is None:
        return NotImplemented
    piece = _put(picks.source.piece(x, picks.dim).clone(), picks, values, accumulate)
    return assembled(piece if picks.source else None, picks.source.sharding(x.shape, picks.dim), x.dtype)


@decomposes("slice_backward.default")
def slice_gradient(grad: Tensor, shape: Sequence[int], dim: int, start: int, _: int, step: int) -> Any:
    """The gradient of a slice that lies on some of the ranks stays with the rows that it was cut from."""
    if step != 1 or not isinstance(grad, GlobalTensor) or not is_cut(grad, [dim := dim % len(shape)]):
        return NotImplemented
    source = Rows.of(grad, dim)
    if all(source.extents) and not spec_of(grad).lopsided:
        return NotImplemented
    start, rows = slice(start, None).indices(shape[dim])[0], source.evened(shape[dim])
    bounds = [min(max(bound - start, 0), source.size) for bound in rows.starts]
    own = source.recut([stop - begin for begin, stop in pairwise(bounds)])
    piece, result = own.piece(grad, dim), assembled(None, rows.sharding(shape, dim), grad.dtype)
    if own:
        piece_of(result).narrow(dim, start + own.start - rows.start, own.stop - own.start).copy_(piece)
    return result


@decomposes("nonzero")
def nonzero(x: Tensor) -> Any:
    return lookups.look_up(x, torch.nonzero, (x,), lambda: _nonzero(x)) if is_cut(x) else NotImplemented


def _nonzero(x: Tensor) -> Tensor:
    source = Rows.of(x, 0)
    piece = source.piece(x, 0)
    found = piece.nonzero()
    found[:, 0] += source.start
    result = _counted(source, x, piece)
    sharding = result.sharding([result.size, x.ndim], 0)
    return assembled(found if result else None, sharding, torch.int64, lopsided=result.is_lopsided(source))


@decomposes("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool or not (is_cut(x) or is_cut(mask)):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return index(x, [mask])


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """Multimodal models put image features among their tokens this way."""
    if mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    if not x.numel() or torch.broadcast_shapes(x.shape, mask.shape) != x.shape:
        return NotImplemented
    mask = mask.expand(x.shape)
    if not (is_cut(x) or is_cut(mask)):
        return NotImplemented
    rows = Rows.of(x if is_cut(x) else mask, 0)
    piece, own_mask = rows.piece(x, 0), rows.piece(mask, 0)
    taken = _counted(rows, mask, own_mask)
    if taken.size > source.numel():
        return NotImplemented
    own_source = taken.piece(source.reshape(-1)[: taken.size], 0)
    return assembled(
        piece.masked_scatter(own_mask, own_source) if rows else None, rows.sharding(x.shape, 0), x.dtype
    )


@decomposes("masked_scatter_")
def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    result = masked_scatter(x, mask, source)
    return result if result is NotImplemented else x.copy_(result)


@decomposes("masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    taken = grad.masked_select(mask)
    unused = torch.Size(shape).numel() - taken.numel()
    return (torch.cat([taken, taken.new_zeros(unused)]) if unused else taken).reshape(shape)

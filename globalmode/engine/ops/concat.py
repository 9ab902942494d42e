"""Concatenating along a split dimension, as classifier-free guidance does at every denoising step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs
from globalmode.comm import world
from globalmode.engine import op_log
from globalmode.engine.ops.by_rule import compute
from globalmode.engine.propagation.decisions import decide
from globalmode.layouts import Layout
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_stored
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.sharding import Sharding, unpartial
from globalmode.tensor.spec import can_be_global, make_spec
from globalmode.tensor.wrapping import wrap


def cat(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The result is split evenly, and each row goes straight to the rank that will hold it."""
    decision, tensors = decide(op, args, kwargs)
    if decision.is_free:
        return compute(op, args, kwargs)
    dim = args[1] if len(args) > 1 else 0
    spread = [t for t in tensors if isinstance(t, GlobalTensor) and t.global_layout.cuts]
    pattern = max(spread, key=lambda tensor: tensor.numel(), default=None)
    if pattern is None or not -pattern.ndim <= dim < pattern.ndim or not all(map(can_be_global, tensors)):
        return compute(op, args, kwargs)
    dim %= pattern.ndim
    if dim not in pattern.global_layout.cuts or len({t.device for t in tensors}) > 1:
        return compute(op, args, kwargs)
    if dim and pattern.ndim == 4 and _is_next_token(tensors, dim):
        return compute(op, args, kwargs)
    op_log.mark(op)

    inputs = [
        tensor for tensor in tensors if tensor.ndim == pattern.ndim or tensor.shape != (0,)
    ]  # as torch does
    if any(
        _without(each.shape, dim) != _without(pattern.shape, dim) or each.ndim != pattern.ndim
        for each in inputs
    ):
        return compute(op, args, kwargs)  # for torch's error
    sample = torch.cat([_miniature(tensor) for tensor in tensors], dim)
    shape = [*pattern.shape[:dim], sum(each.shape[dim] for each in inputs), *pattern.shape[dim + 1 :]]
    source = unpartial(pattern.global_layout)
    others = {d: extents for d, extents in source.cuts.items() if d != dim}
    layout = Layout.of(source.placement, source.sbp, shape, others)
    spec = make_spec(
        Sharding(layout).stored(is_stored(pattern)),
        sample.dtype,
        strides.dense(shape, strides.resized(sample.shape, sample.stride(), shape)),
    )

    pieces, start = [], 0
    for each in inputs:
        bounds = [min(max(bound - start, 0), each.shape[dim]) for bound in layout.starts[dim]]
        extents = others | {dim: tuple(stop - begin for begin, stop in pairwise(bounds))}
        pieces.append(piece_in(each, Sharding(Layout.of(source.placement, source.sbp, each.shape, extents))))
        start += each.shape[dim]
    if world.rank() not in source.placement:
        return wrap(spec.empty(), spec)
    return wrap(spec.conform(torch.cat(pieces, dim).to(spec.dtype)), spec)


def _is_next_token(tensors: Sequence[Tensor], dim: int) -> bool:
    """Whether one whole row joins a long run, as in a decoder's cache.

    Left split, that would be cut anew and gathered for every token. By its rule it is gathered once.
    """
    first, *rest = tensors
    if len(rest) != 1 or first.ndim != rest[0].ndim or first.shape[dim] < 2 or rest[0].shape[dim] != 1:
        return False
    return not (isinstance(rest[0], GlobalTensor) and rest[0].global_layout.cuts)


def _without(shape: Sequence[int], dim: int) -> list[int]:
    return [size for position, size in enumerate(shape) if position != dim]


def _miniature(tensor: Tensor) -> Tensor:
    """At most two of each dimension, in the same order: enough for torch to tell dtype and strides."""
    shape = [min(size, 2) for size in tensor.shape]
    stride = strides.resized(tensor.shape, strides.dense(tensor.shape, tensor.stride()), shape)
    return torch.empty_strided(shape, stride, dtype=tensor.dtype)


def repeat(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Repeating a split dimension is a `cat`."""
    tensor, counts = args
    added = len(counts) - tensor.ndim
    dims = [dim for dim in tensor.global_layout.cuts if added >= 0 and counts[added + dim] > 1]
    if not dims:
        return compute(op, args, kwargs)
    rest = [1 if position == added + dims[0] else count for position, count in enumerate(counts)]
    return op(torch.cat([tensor] * counts[added + dims[0]], dims[0]), rest)

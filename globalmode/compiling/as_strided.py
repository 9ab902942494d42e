"""Turning the `as_strided` by which a piece is viewed into reshapes and slices.

A backend can fuse through those, and is free to lay the viewed tensor out as it likes.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from globalmode import _torch
from globalmode._torch import compiler
from globalmode.tensor import strides

aten = torch.ops.aten

ViewOps = list[tuple[Any, ...]]
"""Ops to apply in turn, each with its arguments after the tensor."""


def without_strides(graph: fx.Graph) -> bool:
    """Rewrite the graph, and return whether no op is left that depends on where a tensor lies in memory."""
    for op in aten.view.default, aten._unsafe_view.default:
        for node in graph.find_nodes(op="call_function", target=op):
            node.target = aten.reshape.default
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        result = node.args[0]
        base, view = compiler.traced_value(result), compiler.traced_value(node)
        ops = as_view_ops(base, view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        if ops is None:
            continue
        with graph.inserting_before(node):
            for op, *args in ops:
                result = graph.call_function(op, (result, *args))
        result.meta.setdefault("val", view)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    return not any(_torch.is_op(node.target) and "as_strided" in node.target.__name__ for node in graph.nodes)


def as_view_ops(base: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> ViewOps | None:
    """The views that give these strides and this offset in a dense tensor, if its strides divide one another.

    The memory is then a grid with an axis for each stride, and the view is a region in that grid.
    """
    if 0 in shape or offset < 0 or not strides.is_dense(base.shape, base.stride()):
        return None
    if tuple(shape) == base.shape and strides.same_order(shape, stride, base.stride()) and not offset:
        return [(aten.alias.default,)]
    moving = sorted((d for d, size in enumerate(shape) if size > 1 and stride[d]), key=lambda d: -stride[d])
    spans = [base.numel(), *(stride[dim] for dim in moving), 1]
    if 0 in spans or any(outer % inner for outer, inner in pairwise(spans)):
        return None
    grid = [outer // inner for outer, inner in pairwise(spans)]
    sizes = [*(shape[dim] for dim in moving), 1]
    starts = [offset % outer // inner for outer, inner in pairwise(spans)]
    if offset >= base.numel() or any(start + size > room for start, size, room in zip(starts, sizes, grid)):
        return None

    ops: ViewOps = []
    in_memory = sorted(range(base.ndim), key=lambda dim: -base.stride()[dim])
    if not base.is_contiguous():
        ops.append((aten.permute.default, in_memory))
    if sizes != grid:
        ops.append((aten.reshape.default, grid))
    ops += [
        (aten.slice.Tensor, axis, start, start + size)
        for axis, (start, size, room) in enumerate(zip(starts, sizes, grid))
        if size < room
    ]
    kept = [size if dim in moving else 1 for dim, size in enumerate(shape)]
    if moving != sorted(moving):
        ops.append((aten.reshape.default, sizes[:-1]))
        ops.append((aten.permute.default, [moving.index(dim) for dim in sorted(moving)]))
    ops.append((aten.reshape.default, kept))
    if math.prod(kept) != math.prod(shape):
        ops.append((aten.expand.default, list(shape)))
    return ops

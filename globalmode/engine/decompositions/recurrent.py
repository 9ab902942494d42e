"""Whole-sequence recurrent kernels, which hand their backward an opaque workspace.

Each rank keeps its own. Together they count as one split tensor of bytes, whose extents the ranks exchange.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.arguments import replaced
from globalmode.engine.decompositions.helpers import Rows, assembled, is_cut, sharding_of
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.errors import LayoutError
from globalmode.rules.recurrent import sequence_flops
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.pieces import piece_of

aten = torch.ops.aten


def _samples(*candidates: tuple[Tensor | None, int]) -> Rows | None:
    """How to cut the batch, if any of these tensors is split. Each comes with its batch dimension."""
    return next((Rows.of(x, dim) for x, dim in candidates if x is not None and is_cut(x)), None)


def _pieces(rows: Rows, args: Sequence[Any], dims: dict[int, int]) -> list[Any]:
    """This rank's arguments, given the batch dimension of those that have one, by position."""

    def piece(value: Any, dim: int | None) -> Any:
        return replaced(value, lambda x: rows.piece(x, dim).contiguous())

    return [piece(value, dims.get(at)) for at, value in enumerate(args)]


def _like(
    piece: Tensor | None, rows: Rows, pattern: Tensor, dim: int | None, dtype: torch.dtype | None = None
) -> Tensor:
    """A result of the pattern's shape: split along `dim`, or a partial sum if it has no batch."""
    return assembled(piece, rows.sharding(pattern.shape, dim, partial=dim is None), dtype or pattern.dtype)


def _workspace(rows: Rows, piece: Tensor | None) -> Tensor:
    bytes_ = rows.counted(0 if piece is None else piece.numel())
    return assembled(piece, bytes_.sharding([bytes_.size], 0), torch.uint8)


def _saved(workspace: Tensor, output: Tensor, dim: int) -> tuple[Rows, Tensor] | None:
    """The forward call's cut of the batch and this rank's workspace; None if that call was made whole."""
    if not isinstance(workspace, GlobalTensor) or not workspace.global_layout.cuts:
        return None
    layout = sharding_of(output).layout
    if list(layout.cuts) != [dim]:
        raise LayoutError(
            "a recurrent layer's output was made whole, as by .numpy(), before its backward pass. "
            "Read it with gm.gather(output) instead."
        )
    return Rows(layout, layout.cuts[dim]), piece_of(workspace)


@decomposes("mkldnn_rnn_layer")
def mkldnn(*args: Any) -> Any:
    x, *weights, hx, cx, _reverse, packed, _mode, hidden = args[:11]
    rows = _samples((x, 1), (hx, 0), (cx, 0))
    if rows is None or packed:
        return NotImplemented
    rows.record_work(sequence_flops(x, weights[:2]))
    pieces = _pieces(rows, args, {0: 1, 5: 0, 6: 0})
    output, hy, cy, workspace = aten.mkldnn_rnn_layer.default(*pieces) if rows else [None] * 4
    return (
        assembled(output, rows.sharding([*x.shape[:2], hidden], 1), x.dtype),
        _like(hy, rows, hx, 0),
        _like(cy, rows, cx, 0),
        _workspace(rows, workspace) if torch.is_grad_enabled() else None,
    )


@decomposes("mkldnn_rnn_layer_backward")
def mkldnn_backward(*args: Any) -> Any:
    x, w_input, w_hidden, _, _, hx, cx, output = args[:8]
    if (saved := _saved(args[-1], output, 1)) is None:
        return NotImplemented
    rows, workspace = saved
    rows.record_work(2 * sequence_flops(x, [w_input, w_hidden]))
    dims = {0: 1, 5: 0, 6: 0, 7: 1, 8: 0, 9: 0, 10: 1, 11: 0, 12: 0}
    pieces = _pieces(rows, args[:-1], dims)
    grads = aten.mkldnn_rnn_layer_backward.default(*pieces, workspace) if rows else [None] * 7
    bias = torch.empty(w_input.shape[0], device="meta")
    patterns = [(x, 1), (w_input, None), (w_hidden, None), (bias, None), (bias, None), (hx, 0), (cx, 0)]
    # The kernel gives both biases one tensor, and all gradients in single precision.
    grads = [grad.clone() if at == 4 and grad is not None else grad for at, grad in enumerate(grads)]
    return tuple(_like(grad, rows, *pattern, torch.float32) for grad, pattern in zip(grads, patterns))


@decomposes("_cudnn_rnn")
def cudnn(*args: Any) -> Any:
    x, weights, _stride, flat, hx, cx = args[:6]
    layers, batch_first, dropout, training, bidirectional, packed = args[9:15]
    dim = 0 if batch_first else 1
    rows = _samples((x, dim), (hx, 1), (cx, 1))
    if rows is None or packed or flat is None or not training or (dropout and layers > 1):
        return NotImplemented
    rows.record_work(sequence_flops(x, weights))
    pieces = _pieces(rows, args, {0: dim, 4: 1, 5: 1})
    output, hy, cy, reserve, _ = aten._cudnn_rnn.default(*pieces) if rows else [None] * 5
    steps, samples, features = x.shape[1 - dim], x.shape[dim], hx.shape[-1] * (1 + bidirectional)
    # The kernel's memory is always sequence first.
    stride = [features, samples * features, 1] if batch_first else None
    shape = [samples, steps, features] if batch_first else [steps, samples, features]
    return (
        assembled(output, rows.sharding(shape, dim), x.dtype, stride),
        _like(hy, rows, hx, 1),
        x.new_empty(0) if cx is None else _like(cy, rows, cx, 1),
        _workspace(rows, reserve),
        flat,
    )


@decomposes("_cudnn_rnn_backward")
def cudnn_backward(*args: Any) -> Any:
    x, weights, _stride, _flat, hx, cx, output = args[:7]
    dim, (reserve, mask) = 0 if args[14] else 1, args[-2:]
    if (saved := _saved(reserve, output, dim)) is None:
        return NotImplemented
    rows, workspace = saved
    rows.record_work(2 * sequence_flops(x, weights))
    pieces = _pieces(rows, args[:-2], {0: dim, 4: 1, 5: 1, 6: dim, 7: dim, 8: 1, 9: 1})
    grad_x, grad_hx, grad_cx, grad_weights = (
        aten._cudnn_rnn_backward.default(*pieces, workspace, mask)
        if rows
        else (None, None, None, [None] * len(weights))
    )
    return (
        _like(grad_x, rows, x, dim),
        _like(grad_hx, rows, hx, 1),
        None if cx is None else _like(grad_cx, rows, cx, 1),
        [_like(grad, rows, weight, None) for grad, weight in zip(grad_weights, weights)] if mask[3] else [],
    )

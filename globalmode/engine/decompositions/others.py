"""Ops whose results differ by device, or whose arguments name positions in a split dimension."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.engine.decompositions.helpers import Rows, accumulator, assembled, is_cut
from globalmode.engine.lopsided import is_on_one_rank
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import whole_of

aten = torch.ops.aten


@decomposes("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> Any:
    """The CPU's backward kernel reads the second result; CUDA's has none, and ignores it."""
    if not x.is_floating_point():
        return NotImplemented
    wide = x.to(accumulator(x.dtype)).contiguous()
    decay = wide.abs().neg().exp()
    return (wide.clamp(max=0) - decay.log1p()).to(x.dtype), decay.to(x.dtype)


@decomposes("baddbmm.default")
def scaled_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Any:
    """diffusers passes `torch.empty` with `beta=0`. That is never read, so it is no reason to move rows."""
    fits = a.ndim == b.ndim == 3 and bias.shape == (*a.shape[:2], b.shape[2]) and bias.device == a.device
    if beta != 0 or not fits or not is_cut(bias) or not (is_cut(a) or is_cut(b)):
        return NotImplemented
    return torch.baddbmm(torch.zeros((), dtype=bias.dtype, device=a.device), a, b, beta=0, alpha=alpha)


@decomposes("stack.default")
def stack(tensors: Sequence[Tensor], dim: int) -> Any:
    """Rows that each lie on one rank, as a loop over a batch leaves them, make a split batch again."""
    if dim or any(t.shape != tensors[0].shape or not t.is_contiguous() for t in tensors):
        return NotImplemented
    if not all(isinstance(t, GlobalTensor) and is_on_one_rank(spec_of(t)) for t in tensors):
        return NotImplemented
    return torch.cat([t.unsqueeze(0) for t in tensors])


# cuDNN serves only bilinear sampling with zero padding and aligned corners.
_CUDNN_SAMPLING = (0, 0, True)


@decomposes("cudnn_grid_sampler")
def grid_sample(x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d.default(x, grid, *_CUDNN_SAMPLING)


@decomposes("cudnn_grid_sampler_backward")
def grid_sample_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward.default(grad, x, grid, *_CUDNN_SAMPLING, [True, True])


@decomposes("_grouped_mm")
def grouped_product(a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: Any) -> Any:
    """A mixture of experts: runs of tokens, which end at `ends`, each meet their own matrix."""
    # The kernel pads rows that are not a multiple of 16 bytes, which a piece could not follow.
    if ends is None or bias is not None or a.ndim != 2 or b.shape[-1] * a.dtype.itemsize % 16:
        return NotImplemented
    sums_tokens = b.ndim == 2  # as for the matrices' gradient
    dim = 1 if sums_tokens else 0
    if is_cut(a, [dim]):
        rows = Rows.of(a, dim)
    elif sums_tokens and is_cut(b, [0]):
        rows = Rows.of(b, 0)
    else:
        return NotImplemented
    if sums_tokens and (a.stride(0) != 1 or b.stride(1) != 1):
        return NotImplemented
    rows.record_work(2 * a.numel() * b.shape[-1])
    own_a, own_b = rows.piece(a, dim), rows.piece(b, 0 if sums_tokens else None)
    own_ends = (whole_of(ends) - rows.start).clamp(0, rows.stop - rows.start)
    piece = aten._grouped_mm.default(own_a, own_b, own_ends, None, dtype) if rows else None
    if sums_tokens:
        sharding = rows.sharding([len(ends), a.shape[0], b.shape[1]], None, partial=True)
    else:
        sharding = rows.sharding([a.shape[0], b.shape[-1]], 0)
    return assembled(piece, sharding, dtype or a.dtype)

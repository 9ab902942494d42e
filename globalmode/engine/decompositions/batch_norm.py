"""Batch norm with the statistics of the whole batch: one small collective forward, and one backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.engine.decompositions.helpers import accumulator, is_cut, summed
from globalmode.engine.decompositions.reductions import moments
from globalmode.engine.propagation.decomposition_table import decomposes
from globalmode.rules.factors import tensors

aten = torch.ops.aten


def _fits(x: Tensor, vectors: Sequence[Tensor]) -> bool:
    """Whether a call is ours to make. For bad arguments, torch's own kernel gives the error."""
    has_batch = is_cut(x) and x.is_floating_point() and x.ndim > 1
    return has_batch and all(vector.shape == x.shape[1:2] for vector in vectors)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (x.ndim - 2))


def _normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    wide = accumulator(x.dtype)
    weight, bias = (None if vector is None else vector.to(wide) for vector in (weight, bias))
    mean, variance = mean.to(wide), variance.to(wide)
    if not is_cut(x, [1]):
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]
    # The kernel's rule keeps channels whole, since the size of its other results differs by device.
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    output = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (output if bias is None else output + _per_channel(bias, x)).to(x.dtype)


@decomposes("native_batch_norm _native_batch_norm_legit.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    vectors = tensors(weight, bias, running_mean, running_var)
    if not _fits(x, vectors) or (training and x.numel() == x.shape[1]):
        return NotImplemented
    if not training:
        if running_mean is None or running_var is None or not is_cut(x, [1]):
            return NotImplemented
        return _normalised(x, weight, bias, running_mean, running_var, eps), x.new_empty(0), x.new_empty(0)
    wide, count = accumulator(x.dtype), x.numel() // x.shape[1]

    def of_piece(piece: Tensor) -> list[Tensor]:
        mean, variance = torch.batch_norm_update_stats(piece.to(wide), None, None, 0.0)
        return [_per_channel(variance, piece), _per_channel(mean, piece)]

    variance, mean = (value.reshape(-1) for value in moments(x, [0, *range(2, x.ndim)], of_piece))
    for running, value in [(running_mean, mean), (running_var, variance * (count / (count - 1)))]:
        if running is not None:
            running.copy_(running.to(wide) * (1 - momentum) + value * momentum)
    output = _normalised(x, weight, bias, mean, variance, eps)
    saved = (vectors[0] if vectors else x).dtype if x.device.type == "cpu" else wide
    return output, mean.to(saved, copy=True), (variance + eps).rsqrt().to(saved)


@decomposes("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Any:
    if not training or not (is_cut(x) or is_cut(grad)):
        return NotImplemented
    dtypes = [x.dtype, *[(mean if weight is None else weight).dtype] * 2]
    wide, count = accumulator(x.dtype), x.numel() // x.shape[1]
    grad, x, mean, invstd = (value.to(wide) for value in (grad, x, mean, invstd))
    scale = torch.ones_like(mean) if weight is None else weight.to(wide)
    # First as if the statistics were constants; then take off what flows through them.
    grad_x, *sums = aten.native_batch_norm_backward.default(
        grad, x, scale, mean, invstd.pow(-2), mean, invstd, False, 0.0, [mask[0], True, True]
    )
    grad_weight, grad_bias = (value.clone() for value in summed(torch.stack(sums)))
    if mask[0]:
        share = scale * invstd / count
        slope, offset = _per_channel(share * invstd * grad_weight, x), _per_channel(share * grad_bias, x)
        grad_x = grad_x - torch.addcmul(offset, x - _per_channel(mean, x), slope)
    results = zip((grad_x, grad_weight, grad_bias), dtypes, mask)
    return tuple(value.to(dtype) if is_wanted else None for value, dtype, is_wanted in results)


# The other kernels' calls become the native one. It needs no reserve space, so theirs is left empty.


def _no_reserve(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8)


@decomposes("_native_batch_norm_legit.no_stats")
def without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *settings)


@decomposes("miopen_batch_norm")
def miopen(*args: Any) -> Any:
    return aten.native_batch_norm.default(*args)


@decomposes("cudnn_batch_norm")
def cudnn(x: Tensor, *rest: Any) -> Any:
    return (*miopen(x, *rest), _no_reserve(x)) if is_cut(x) else NotImplemented


@decomposes("cudnn_batch_norm_backward miopen_batch_norm_backward")
def cudnn_backward(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return aten.native_batch_norm_backward.default(grad, x, *rest[:5], True, rest[5], [True] * 3)


@decomposes("_batch_norm_with_update")
def with_update(x: Tensor, *rest: Any) -> Any:
    return cudnn(x, *rest[:4], True, *rest[4:])


@decomposes("batch_norm_backward")
def with_reserve_backward(*args: Any) -> Any:
    return aten.native_batch_norm_backward.default(*args[:-1])

"""Losses that take a mean over a split batch."""

from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.engine.decompositions.helpers import accumulator, is_cut, summed
from globalmode.engine.propagation.decomposition_table import decomposes_with_op
from globalmode.rules.factors import tensors
from globalmode.rules.losses import MEAN, NONE, SUM


def _with_reduction(op: Op, args: Any, reduction: int) -> list[Any] | None:
    """The arguments with another reduction in place of the mean; None unless it is a mean of split losses."""
    at = [argument.name for argument in _torch.schema(op).arguments].index("reduction")
    if args[at] != MEAN or not any(map(is_cut, tensors(*args))):
        return None
    return [*args[:at], reduction, *args[at + 1 :]]


@decomposes_with_op(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits multi_margin_loss multilabel_margin_loss_forward"
)
def mean_loss(op: Op, *args: Any) -> Any:
    if (unreduced := _with_reduction(op, args, NONE)) is None:
        return NotImplemented
    losses = op(*unreduced)
    return (losses[0].mean(), *losses[1:]) if isinstance(losses, tuple) else losses.mean()


def _mean_backward(op: Op, args: Any, count: int) -> Any:
    if (total := _with_reduction(op, args, SUM)) is None or not count:
        return NotImplemented
    return op(total[0] / count, *total[1:])


@decomposes_with_op(
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward "
    "binary_cross_entropy_backward"
)
def elementwise_backward(op: Op, *args: Any) -> Any:
    return _mean_backward(op, args, args[1].numel())


@decomposes_with_op("multi_margin_loss_backward multilabel_margin_loss_backward")
def margin_backward(op: Op, *args: Any) -> Any:
    return _mean_backward(op, args, args[1].shape[:-1].numel())


@decomposes_with_op("nll_loss_forward nll_loss2d_forward")
def nll(op: Op, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """The mean is over the targets' weights, of which ranks may hold any share."""
    if reduction != MEAN or x.ndim < 2 or not (is_cut(x) or is_cut(target)):
        return NotImplemented
    wide = accumulator(x.dtype)
    # A sum in half precision could overflow where the mean does not.
    loss = op(x, target, weight, NONE, ignored)[0].sum(dtype=wide)
    total = op(x, target, weight, SUM, ignored)[1].to(wide)
    loss, total = summed(torch.stack([loss, total]))
    return (loss / total).to(x.dtype), total.to(x.dtype, copy=True)

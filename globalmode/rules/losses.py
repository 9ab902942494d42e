"""Losses. Unreduced and summed ones may be split; a mean divides by the whole count, so it may not."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import broadcast_to, factors, names, only, tensors, whole
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for

NONE, MEAN, SUM = range(3)
"""The values of a `reduction` argument."""


def _reduction(rest: Sequence[Any]) -> int:
    """In the elementwise losses, the first argument after the tensors."""
    return next(value for value in rest if isinstance(value, int))


def _loss_dims(operands: Sequence[Tensor], reduction: int) -> list[str]:
    ndim = max(operand.ndim for operand in operands)
    return [UNSPLIT] * ndim if reduction == MEAN else names(ndim)


@rule_for(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss",
    "binary_cross_entropy binary_cross_entropy_with_logits",
)
def elementwise_loss(*args: Any) -> Rule:
    operands, reduction = tensors(*args), _reduction(args)
    dims = _loss_dims(operands, reduction)
    inputs = [broadcast_to(operand, dims) for operand in operands]
    return Rule((inputs, [dims if reduction == NONE else []]), sums=factors(dims))


@rule_for(
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward",
    "binary_cross_entropy_backward",
)
def elementwise_loss_backward(*args: Any) -> Rule:
    operands = tensors(*args)
    dims = _loss_dims(operands, _reduction(args))
    return Rule(([broadcast_to(operand, dims) for operand in operands], [dims]))


def _classified(x: Tensor, target: Tensor, split: bool) -> tuple[list[str], list[str]]:
    """The names of scores, whose classes are never split, and of their targets."""
    if x.ndim == 1 or not split:
        return whole(x), whole(target)
    scores = names(x.ndim, unsplit=[1])
    return scores, factors(scores)


@rule_for("nll_loss_forward nll_loss2d_forward")
def nll(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Rule:
    scores, targets = _classified(x, target, reduction != MEAN)
    # Unreduced, the total weight is zero, which is as good a sum as any.
    results = [targets if reduction == NONE and x.ndim > 1 else [], []]
    return Rule(([scores, targets, *map(whole, tensors(weight))], results), sums=factors(targets))


@rule_for("nll_loss_backward nll_loss2d_backward")
def nll_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Rule:
    """The whole batch's total weight is an operand, so a mean may be split here."""
    scores, targets = _classified(x, target, split=True)
    grads = targets if reduction == NONE and x.ndim > 1 else whole(grad)
    return Rule(([grads, scores, targets, *map(whole, tensors(weight, total))], [scores]))


def _samples(x: Tensor, reduction: int, *operands: Tensor) -> list[list[str]]:
    """The margin losses: operands lead with the samples, unless there is just one."""
    name = "n" if x.ndim == 2 and reduction != MEAN else UNSPLIT
    return [only(operand.ndim, 0, name) for operand in operands]


@rule_for("multi_margin_loss")
def margin(x: Tensor, target: Tensor, p: float, gap: float, weight: Tensor | None, reduction: int) -> Rule:
    scores, targets = _samples(x, reduction, x, target)
    result = targets if reduction == NONE else []
    return Rule(([scores, targets, *map(whole, tensors(weight))], [result]), sums="n")


@rule_for("multi_margin_loss_backward")
def margin_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Rule:
    inputs = _samples(x, rest[-1], grad, x, target)
    return Rule(([*inputs, *map(whole, tensors(*rest))], [inputs[1]]))


@rule_for("multilabel_margin_loss_forward")
def multilabel(x: Tensor, target: Tensor, reduction: int) -> Rule:
    scores, targets = _samples(x, reduction, x, target)
    return Rule(([scores, targets], [scores[:-1] if reduction == NONE else [], targets]), sums="n")


@rule_for("multilabel_margin_loss_backward")
def multilabel_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor) -> Rule:
    inputs = _samples(x, reduction, grad, x, target, is_target)
    return Rule((inputs, [inputs[1]]))

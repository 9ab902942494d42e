"""The sum that ends a ResNet block, with the biases of the convolutions before it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from globalmode import Rule
from globalmode_kernels.ops.checks import check_alike, check_operand, widened
from globalmode_kernels.ops.images import channels_last, is_channels_last, laid_out_like, per_channel
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import BLOCK, Entry, Source, blocks_for, float_bits, pack_width

SOURCE = Source("biased_residual", packed=("biased_residual",))


def biased_residual(
    x: Tensor,
    residual: Tensor,
    bias: Tensor | None = None,
    residual_bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`(x + bias + residual + residual_bias) * scale` for `[batch, channels, ...]`, with a bias per channel.

    The result is channels-last if `x` is.

    >>> biased_residual(torch.ones(1, 2), torch.ones(1, 2), torch.tensor([0.0, 4.0]), scale=0.5)
    tensor([[1., 3.]])
    """
    result: Tensor = KERNEL(x, residual, bias, residual_bias, scale)
    return result


def _check(x: Tensor, residual: Tensor, bias: Any, residual_bias: Any, scale: float) -> None:
    op = "biased_residual"
    check_alike(op, x=x, residual=residual)
    if x.ndim < 2:
        raise ValueError(f"{op}() takes a [batch, channels, ...] tensor, but x is {list(x.shape)}.")
    check_operand(op, "bias", bias, x, x.shape[1:2])
    check_operand(op, "residual_bias", residual_bias, x, x.shape[1:2])
    if not isinstance(scale, int | float):
        raise TypeError(f"{op}() takes a number for scale, not {scale!r}.")


def reference(
    x: Tensor, residual: Tensor, bias: Tensor | None, residual_bias: Tensor | None, scale: float
) -> Tensor:
    left, right = (
        widened(term) if own is None else widened(term) + per_channel(own, x)
        for term, own in ((x, bias), (residual, residual_bias))
    )
    return laid_out_like(((left + right) * scale).to(x.dtype), x)


def _fake(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x) if is_channels_last(x) else x.new_empty(x.shape)


def _launch(plan: Plan, x: Tensor, residual: Tensor, bias: Any, residual_bias: Any, scale: float) -> Tensor:
    is_last = is_channels_last(x)
    out = plan.empty_like(x) if is_last else plan.empty(x.shape)
    if count := x.numel():
        layout = channels_last(x) if is_last else torch.contiguous_format
        terms = plan.copied(x, layout), plan.copied(residual, layout)
        biases = [None if own is None else plan.copied(own) for own in (bias, residual_bias)]
        run, channels = 1 if is_last else math.prod(x.shape[2:]), x.shape[1]
        width = pack_width((*terms, *biases), channels) if run == 1 else pack_width(terms, run)
        entry = Entry(SOURCE, "biased_residual", x.dtype, width)
        numbers = count, run, channels, float_bits(*biases), float(scale)
        plan.launch(entry, blocks_for(count, width), (BLOCK, 1), (*terms, *biases, out), *numbers)
    return out


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 5, 12, 20), draw(2, 5, 12, 20), draw(5), None, 0.5
    yield draw(2, 5, 7, 16).permute(0, 3, 1, 2), draw(2, 16, 5, 7), draw(16).float(), draw(16), 1.0
    yield draw(2, 5, 7), draw(2, 5, 7), draw(5), draw(5), 1.0


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule=Rule("n c ..., n c ..., c, c -> n c ..."),
    samples=_samples,
)

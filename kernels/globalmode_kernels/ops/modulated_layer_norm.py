"""The norm that opens each half of a diffusion transformer's block."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from globalmode import Rule
from globalmode_kernels.ops.checks import (
    check_eps,
    check_flag,
    check_modulation,
    check_operand,
    check_tokens,
    widened,
)
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import (
    Entry,
    Source,
    ceil_div,
    float_bits,
    pack_width,
    row_block,
    row_strides,
)

SOURCE = Source("modulated_layer_norm", packed=("modulated_layer_norm",))


def modulated_layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    plus_one: bool = True,
) -> Tensor:
    """`layer_norm(x, weight, bias, eps) * (1 + scale) + shift`, over the last of `[batch, tokens, channels]`.

    `scale` and `shift` may have one sample, one token or both. With `plus_one=False` the factor is `scale`.

    >>> x, ones = torch.tensor([[[-1.0, 1.0]]]), torch.ones(1, 1, 2)
    >>> modulated_layer_norm(x, ones, ones, eps=0.0)
    tensor([[[-1.,  3.]]])
    """
    result: Tensor = KERNEL(x, scale, shift, weight, bias, eps, plus_one)
    return result


def _check(x: Tensor, scale: Any, shift: Any, weight: Any, bias: Any, eps: float, plus_one: bool) -> None:
    op = "modulated_layer_norm"
    check_tokens(op, "x", x)
    check_modulation(op, "scale", scale, x)
    check_modulation(op, "shift", shift, x)
    check_operand(op, "weight", weight, x, x.shape[2:])
    check_operand(op, "bias", bias, x, x.shape[2:])
    check_eps(op, eps)
    check_flag(op, "plus_one", plus_one)


def reference(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    plus_one: bool,
) -> Tensor:
    y = torch.layer_norm(widened(x), x.shape[2:], None, None, eps)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if scale is None else y * (widened(scale) + float(plus_one))
    y = y if shift is None else y + shift
    return y.to(x.dtype).contiguous()


def _fake(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _launch(
    plan: Plan, x: Tensor, scale: Any, shift: Any, weight: Any, bias: Any, eps: float, plus_one: bool
) -> Tensor:
    out = plan.empty(x.shape)
    if x.numel():
        batch, tokens, channels = x.shape
        inputs = [None if t is None else plan.with_dense_rows(t) for t in (x, scale, shift, weight, bias)]
        strides = [stride for tensor in inputs[:3] for stride in row_strides(tensor)]
        width = pack_width(inputs, channels, *strides)
        entry, block = Entry(SOURCE, "modulated_layer_norm", x.dtype, width), row_block(channels // width)
        offset = float(plus_one or scale is None)
        numbers = batch * tokens, tokens, channels, *strides, float_bits(*inputs[1:]), offset, float(eps)
        plan.launch(entry, ceil_div(batch * tokens, block[1]), block, (*inputs, out), *numbers)
    return out


def _rule(x: Tensor, scale: Any, shift: Any, weight: Any, bias: Any, *options: Any) -> Rule:
    operands = zip(["b t _", "b t _", "b t _", "_", "_"], [x, scale, shift, weight, bias])
    return Rule(f"{', '.join(dims for dims, given in operands if given is not None)} -> b t _")


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 3, 1536) + 1, *draw(2, 1, 3072).chunk(2, -1), None, None, 1e-6, True
    yield draw(2, 9, 21), draw(1, 9, 21).float(), None, draw(21), draw(21), 1e-5, False


KERNEL = Kernel(
    SOURCE, check=_check, reference=reference, launch=_launch, fake=_fake, rule=_rule, samples=_samples
)

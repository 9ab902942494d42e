"""The sum that ends each half of a diffusion transformer's block."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from globalmode_kernels.ops.checks import check_alike, check_floats, check_modulation, check_tokens, widened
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

SOURCE = Source("gated_residual", packed=("gated_residual",))


def gated_residual(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    """`x + gate * y` for `[batch, tokens, channels]`. The gate may have one sample, one token or both.

    >>> gated_residual(torch.ones(1, 1, 2), torch.ones(1, 1, 2), torch.tensor([[[2.0, 3.0]]]))
    tensor([[[3., 4.]]])
    """
    result: Tensor = KERNEL(x, y, gate)
    return result


def _check(x: Tensor, y: Tensor, gate: Tensor) -> None:
    check_tokens("gated_residual", "x", x)
    check_alike("gated_residual", x=x, y=y)
    check_floats("gated_residual", "gate", gate)
    check_modulation("gated_residual", "gate", gate, x)


def reference(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(widened(x), widened(y), gate).to(x.dtype).contiguous()


def _fake(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _launch(plan: Plan, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    out = plan.empty(x.shape)
    if x.numel():
        batch, tokens, channels = x.shape
        inputs = [plan.with_dense_rows(tensor) for tensor in (x, y, gate)]
        strides = [stride for tensor in inputs for stride in row_strides(tensor)]
        width = pack_width(inputs, channels, *strides)
        entry, block = Entry(SOURCE, "gated_residual", x.dtype, width), row_block(channels // width)
        numbers = batch * tokens, tokens, channels, *strides, float_bits(gate)
        plan.launch(entry, ceil_div(batch * tokens, block[1]), block, (*inputs, out), *numbers)
    return out


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 9, 200), draw(2, 12, 200)[:, 3:], draw(2, 1, 600)[..., 200:400]
    yield draw(2, 9, 15), draw(2, 9, 15), draw(1, 9, 15).float()


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule="b t c, b t c, b t c -> b t c",
    samples=_samples,
)

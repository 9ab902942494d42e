"""GELU, written straight into the concatenation that the next matmul reads."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from globalmode_kernels.ops.checks import check_same_device, check_same_dtype, check_tokens, widened
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import Entry, Source, ceil_div, pack_width, row_block, row_strides

SOURCE = Source("cat_gelu", packed=("cat_gelu",))


def cat_gelu(first: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    """`torch.cat([first, gelu(x, approximate=approximate)], -1)` for `[batch, tokens, channels]`.

    >>> cat_gelu(torch.tensor([[[-1.0]]]), torch.tensor([[[0.0, 10.0]]]))
    tensor([[[-1.,  0., 10.]]])
    """
    result: Tensor = KERNEL(first, x, approximate)
    return result


def _check(first: Tensor, x: Tensor, approximate: str) -> None:
    op = "cat_gelu"
    check_tokens(op, "first", first)
    check_tokens(op, "x", x)
    check_same_dtype(op, "x", x, "first", first)
    check_same_device(op, "x", x, "first", first)
    if first.shape[:2] != x.shape[:2]:
        raise ValueError(
            f"{op}() needs one batch and number of tokens, but first is {list(first.shape)} and x is "
            f"{list(x.shape)}."
        )
    if approximate not in ("none", "tanh"):
        raise ValueError(f"{op}() takes 'none' or 'tanh' for approximate, not {approximate!r}.")


def reference(first: Tensor, x: Tensor, approximate: str) -> Tensor:
    return torch.cat([first, gelu(widened(x), approximate=approximate).to(x.dtype)], -1).contiguous()


def _fake(first: Tensor, x: Tensor, approximate: str) -> Tensor:
    return x.new_empty((*x.shape[:2], first.shape[2] + x.shape[2]))


def _launch(plan: Plan, first: Tensor, x: Tensor, approximate: str) -> Tensor:
    (batch, tokens, first_channels), channels = first.shape, x.shape[2]
    out = plan.empty((batch, tokens, first_channels + channels))
    if out.numel():
        inputs = [plan.with_dense_rows(tensor) if tensor.numel() else None for tensor in (first, x)]
        strides = [stride for tensor in inputs for stride in row_strides(tensor)]
        width = pack_width((out, *inputs), first_channels, channels, *strides)
        entry, block = Entry(SOURCE, "cat_gelu", x.dtype, width), row_block(out.shape[2] // width)
        numbers = batch * tokens, tokens, first_channels, channels, *strides, approximate == "tanh"
        plan.launch(entry, ceil_div(batch * tokens, block[1]), block, (*inputs, out), *numbers)
    return out


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 9, 48), draw(2, 9, 192) * 2, "tanh"
    yield draw(2, 9, 5), draw(2, 9, 21) * 2, "none"


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule="b t _, b t _ -> b t _",
    samples=_samples,
)

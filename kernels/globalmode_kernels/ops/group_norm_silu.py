"""The norm and activation that open each half of a diffusion ResNet block."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import silu

from globalmode.rules.rule import Rule
from globalmode_kernels.ops.checks import check_divides, check_floats, check_same_device, widened
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.program import BLOCK, Driver, Entry, Source, ceil_div, pack_width

SOURCE = Source(
    "group_norm_silu",
    packed=("contiguous_moments", "contiguous_apply", "channels_last_moments", "channels_last_apply"),
    plain=("channels_last_affine",),
)

# These follow from the hardware's limits, and have not been tuned on a GPU.
_BLOCKS_PER_MULTIPROCESSOR = 8  # two rounds of the four that always fit
_LEAST_PACKS_PER_THREAD = 2
_ONE_LAUNCH_PACKS_PER_THREAD = 8  # a group this small takes less time than a second launch


def group_norm_silu(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`silu(group_norm(x, num_groups, weight, bias, eps))` for `x` of shape `[batch, channels, ...]`.

    The result has the dtype of `x`, and is channels-last if `x` is. `weight` and `bias` have the dtype of
    `x` or, as under autocast, float32.

    >>> group_norm_silu(torch.tensor([[[-1.0, 1.0]]]), 1)
    tensor([[[-0.2689,  0.7311]]])
    """
    _check(x, num_groups, weight, bias, eps)
    result: torch.Tensor = KERNEL(x, int(num_groups), weight, bias, float(eps))
    return result


def _check(
    x: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> None:
    op = "group_norm_silu"
    check_floats(op, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{op}() takes a [batch, channels, ...] tensor, but x is {list(x.shape)}.")
    check_divides(op, "num_groups", num_groups, "the number of channels", x.shape[1])
    for name, value in (("weight", weight), ("bias", bias)):
        if value is None:
            continue
        check_floats(op, name, value)
        check_same_device(op, name, value, "x", x)
        if value.shape != x.shape[1:2]:
            raise ValueError(
                f"{op}() needs one {name} per channel, {x.shape[1]}, but {name} is {list(value.shape)}."
            )
        if value.dtype != x.dtype and (value.dtype != torch.float32 or x.dtype == torch.float64):
            raise TypeError(
                f"{op}() got x of {x.dtype} and {name} of {value.dtype}. Convert one: {name}.to(x.dtype)."
            )
    if not eps >= 0:
        raise ValueError(f"{op}() needs eps to be at least 0, but it is {eps}.")


def reference(
    x: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    if x.numel() == 0:
        # Norms of nothing have NaN gradients. This has zeros.
        return x * sum(value.sum() for value in (weight, bias) if value is not None)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # group_norm's backward cannot have a bias alone
    weight, bias = (None if value is None else widened(value) for value in (weight, bias))
    # PyTorch's channels-last kernel for the CPU subtracts squares, and loses the variance under a large mean.
    out = silu(torch.group_norm(widened(x).contiguous(), num_groups, weight, bias, eps)).to(x.dtype)
    return out.movedim(1, -1).contiguous().movedim(-1, 1) if _is_channels_last(x) else out


def _is_channels_last(x: torch.Tensor) -> bool:
    if x.ndim not in (4, 5) or x.is_contiguous():
        return False
    return x.is_contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def _fake(
    x: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    return torch.empty_like(x) if _is_channels_last(x) else x.new_empty(x.shape)


def _launch(
    driver: Driver,
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    out = _fake(x, num_groups, weight, bias, eps)
    if x.numel() == 0:
        return out
    if weight is not None and bias is not None and weight.dtype != bias.dtype:
        weight, bias = weight.float(), bias.float()
    weight, bias = (None if value is None else value.contiguous() for value in (weight, bias))
    is_float = any(value is not None and value.dtype == torch.float32 for value in (weight, bias))
    if _is_channels_last(x):
        _launch_channels_last(driver, x, out, num_groups, (weight, bias), (is_float, eps))
    else:
        _launch_contiguous(driver, x.contiguous(), out, num_groups, (weight, bias), (is_float, eps))
    return out


def _launch_contiguous(
    driver: Driver,
    x: torch.Tensor,
    out: torch.Tensor,
    groups: int,
    parameters: tuple[torch.Tensor | None, ...],
    options: tuple[bool, float],
) -> None:
    pixels = math.prod(x.shape[2:])
    all_groups, length = x.shape[0] * groups, x.shape[1] // groups * pixels
    width = pack_width((x, out), pixels)
    stride = BLOCK * width
    chunks, chunk_length = 1, length
    if length > _ONE_LAUNCH_PACKS_PER_THREAD * stride:
        chunks, chunk_length = _chunks(length, stride, all_groups, driver.multiprocessors)
    blocks, sizes = all_groups * chunks, (length, chunks, chunk_length)
    partials = None
    if chunks > 1:
        partials = x.new_empty((blocks, 3), dtype=torch.float32)
        moments = Entry(SOURCE, "contiguous_moments", x.dtype, width)
        driver.launch(moments, blocks, (BLOCK, 1), (x, partials, *sizes))
    apply = Entry(SOURCE, "contiguous_apply", x.dtype, width)
    driver.launch(
        apply, blocks, (BLOCK, 1), (x, partials, *parameters, out, *sizes, groups, pixels, *options)
    )


def _launch_channels_last(
    driver: Driver,
    x: torch.Tensor,
    out: torch.Tensor,
    groups: int,
    parameters: tuple[torch.Tensor | None, ...],
    options: tuple[bool, float],
) -> None:
    samples, channels, pixels = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    width = pack_width((x, out), channels)
    columns = _columns(channels // width)
    block = (columns, BLOCK // columns)
    strips = samples * ceil_div(channels // width, columns)
    chunks, chunk_pixels = _chunks(pixels, block[1], strips, driver.multiprocessors)
    sizes = (pixels, channels, chunks, chunk_pixels)
    partials = x.new_empty((samples, chunks, channels, 3), dtype=torch.float32)
    affine = x.new_empty((samples, 3, channels), dtype=torch.float32)
    moments = Entry(SOURCE, "channels_last_moments", x.dtype, width)
    driver.launch(moments, strips * chunks, block, (x, partials, *sizes))
    join = Entry(SOURCE, "channels_last_affine", x.dtype, None)
    args = (partials, *parameters, affine, channels, chunks, groups, *options)
    driver.launch(join, samples * groups, (BLOCK, 1), args)
    apply = Entry(SOURCE, "channels_last_apply", x.dtype, width)
    driver.launch(apply, strips * chunks, block, (x, affine, out, *sizes))


def _chunks(length: int, stride: int, others: int, multiprocessors: int) -> tuple[int, int]:
    """How many chunks to cut `length` into, and how long, so that `others` times as many fill the GPU.

    A block takes `stride` of the length at a time.
    """
    wanted = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * multiprocessors, others)
    chunk_length = stride * max(_LEAST_PACKS_PER_THREAD, ceil_div(length, wanted * stride))
    return ceil_div(length, chunk_length), chunk_length


@functools.cache
def _columns(packs: int) -> int:
    """The power of two for a block's width that leaves the fewest threads without channels."""
    widths = (16, 8) if packs > 4 else (4, 2, 1)
    return min(widths, key=lambda columns: -packs % columns)


def _rule(
    x: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> Rule:
    dims = "n" + " _" * (x.ndim - 1)
    return Rule(f"{dims}, _, _ -> {dims}")


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    # Wide and narrow packs, in groups that are cut into chunks and in groups that are not.
    for shape in ((1, 24, 48, 48), (2, 24, 4, 4), (2, 6, 29, 29)):
        x, weight, bias = draw(*shape) * 2 + 1, draw(shape[1]), draw(shape[1])
        yield x, 2, weight, bias, 1e-5
        yield x.contiguous(memory_format=torch.channels_last), 2, weight.float(), bias.float(), 1e-5


KERNEL = Kernel(
    SOURCE, check=_check, reference=reference, launch=_launch, fake=_fake, rule=_rule, samples=_samples
)

"""The norm and activation that open each half of a diffusion ResNet block."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import silu

from globalmode import Rule
from globalmode_kernels.ops.checks import (
    are_mixed_by_autocast,
    check_divides,
    check_floats,
    check_number,
    check_operand,
    widened,
)
from globalmode_kernels.ops.images import is_channels_last, laid_out_like, per_channel
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan, Pointers
from globalmode_kernels.runtime.program import BLOCK, WARP, Entry, Source, ceil_div, float_bits, pack_width

SOURCE = Source(
    "group_norm_silu",
    packed=("contiguous_moments", "contiguous_apply", "channels_last_moments", "channels_last_apply"),
    plain=("channels_last_affine",),
)

# These follow from the hardware's limits, and have not been tuned on a GPU.
_BLOCKS_PER_MULTIPROCESSOR = 8  # at least two rounds of the three or four that fit
_LEAST_PACKS_PER_THREAD = 2
_ONE_LAUNCH_PACKS_PER_THREAD = 8  # a group this small takes less time than a second launch


def group_norm_silu(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    conv_bias: torch.Tensor | None = None,
    embedding: torch.Tensor | None = None,
) -> torch.Tensor:
    """`silu(group_norm(x, num_groups, weight, bias, eps))` for `x` of shape `[batch, channels, ...]`.

    The result has the dtype of `x`, and is channels-last if `x` is. `weight` and `bias` have the dtype of
    `x` or float32. Under autocast they may have any.

    `conv_bias`, of shape `[channels]`, and `embedding`, of shape `[batch or 1, channels, 1, ...]`, are added
    to `x` first. They too have the dtype of `x` or float32.

    >>> group_norm_silu(torch.tensor([[[-1.0, 1.0]]]), 1)
    tensor([[[-0.2689,  0.7311]]])
    """
    if weight is not None and are_mixed_by_autocast(x, weight):
        weight = weight.to(torch.promote_types(x.dtype, torch.float32))
    if bias is not None and are_mixed_by_autocast(x, bias):
        bias = bias.to(torch.promote_types(x.dtype, torch.float32))
    if type(num_groups) is not int or type(eps) is not float:
        _check(x, num_groups, weight, bias, eps, conv_bias, embedding)
        num_groups, eps = int(num_groups), float(eps)
    result: torch.Tensor = KERNEL(x, num_groups, weight, bias, eps, conv_bias, embedding)
    return result


def _check(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    conv_bias: torch.Tensor | None = None,
    embedding: torch.Tensor | None = None,
) -> None:
    op = "group_norm_silu"
    check_floats(op, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{op}() takes a [batch, channels, ...] tensor, but x is {list(x.shape)}.")
    check_divides(op, "num_groups", num_groups, "the number of channels", x.shape[1])
    for name, value in (("weight", weight), ("bias", bias), ("conv_bias", conv_bias)):
        check_operand(op, name, value, x, x.shape[1:2])
    ones = (1,) * (x.ndim - 2)
    check_operand(op, "embedding", embedding, x, (*x.shape[:2], *ones), (1, x.shape[1], *ones))
    check_number(op, "eps", eps)


def reference(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    conv_bias: torch.Tensor | None = None,
    embedding: torch.Tensor | None = None,
) -> torch.Tensor:
    if x.numel() == 0:
        # Norms of nothing have NaN gradients. This has zeros.
        return x * sum(value.sum() for value in (weight, bias, conv_bias, embedding) if value is not None)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # group_norm's backward cannot have a bias alone
    weight, bias = (None if value is None else widened(value) for value in (weight, bias))
    wide = widened(x)
    wide = wide if conv_bias is None else wide + per_channel(conv_bias, x)
    wide = wide if embedding is None else wide + embedding
    # PyTorch's channels-last kernel for the CPU subtracts squares, and loses the variance under a large mean.
    out = silu(torch.group_norm(wide.contiguous(), num_groups, weight, bias, eps)).to(x.dtype)
    return laid_out_like(out, x)


def _fake(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    conv_bias: torch.Tensor | None = None,
    embedding: torch.Tensor | None = None,
) -> torch.Tensor:
    return torch.empty_like(x) if is_channels_last(x) else x.new_empty(x.shape)


def _launch(
    plan: Plan,
    x: torch.Tensor,
    groups: int,
    weight: Any,
    bias: Any,
    eps: float,
    conv_bias: Any,
    embedding: Any,
) -> torch.Tensor:
    out = plan.empty_like(x) if is_channels_last(x) else plan.empty(x.shape)
    if x.numel() == 0:
        return out
    operands = tuple(None if t is None else plan.copied(t) for t in (weight, bias, conv_bias, embedding))
    embedding_stride = 0 if embedding is None or len(embedding) == 1 else x.shape[1]
    options = (float_bits(*operands), embedding_stride, float(eps))
    if is_channels_last(x):
        _launch_channels_last(plan, x, out, groups, operands, options)
    else:
        _launch_contiguous(plan, plan.copied(x), out, groups, operands, options)
    return out


def _launch_contiguous(
    plan: Plan,
    x: torch.Tensor,
    out: torch.Tensor,
    groups: int,
    operands: Pointers,
    options: tuple[float, ...],
) -> None:
    pixels = math.prod(x.shape[2:])
    all_groups, length = x.shape[0] * groups, x.shape[1] // groups * pixels
    width = pack_width((x, out), pixels)
    is_small = length <= _ONE_LAUNCH_PACKS_PER_THREAD * BLOCK * width
    if (
        is_small
    ):  # Each of a group's blocks takes the whole group's moments, so more than one round is a waste.
        chunks, chunk_length = _chunks(length, WARP * width, 1, ceil_div(plan.multiprocessors, all_groups))
    else:
        wanted = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * plan.multiprocessors, all_groups)
        chunks, chunk_length = _chunks(length, BLOCK * width, _LEAST_PACKS_PER_THREAD, wanted)
    blocks, sizes = all_groups * chunks, (length, chunks, chunk_length, groups, pixels, *options)
    partials = None
    if not is_small:
        partials = plan.empty((blocks, 3), torch.float32)
        moments = Entry(SOURCE, "contiguous_moments", x.dtype, width)
        plan.launch(moments, blocks, (BLOCK, 1), (x, partials, *operands), *sizes)
    apply = Entry(SOURCE, "contiguous_apply", x.dtype, width)
    plan.launch(apply, blocks, (BLOCK, 1), (x, partials, *operands, out), *sizes)


def _launch_channels_last(
    plan: Plan,
    x: torch.Tensor,
    out: torch.Tensor,
    groups: int,
    operands: Pointers,
    options: tuple[float, ...],
) -> None:
    samples, channels, pixels = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    width = pack_width((x, out), channels)
    columns = _columns(channels // width)
    block = (columns, BLOCK // columns)
    strips = samples * ceil_div(channels // width, columns)
    wanted = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * plan.multiprocessors, strips)
    chunks, chunk_pixels = _chunks(pixels, block[1], _LEAST_PACKS_PER_THREAD, wanted)
    if strips * chunks < plan.multiprocessors:  # Idle threads are better than idle multiprocessors.
        chunks, chunk_pixels = _chunks(pixels, 1, 1, ceil_div(plan.multiprocessors, strips))
    sizes = (pixels, channels, chunks, chunk_pixels)
    partials = plan.empty((samples, chunks, channels, 3), torch.float32)
    affine = plan.empty((samples, 3, channels), torch.float32)
    moments = Entry(SOURCE, "channels_last_moments", x.dtype, width)
    plan.launch(moments, strips * chunks, block, (x, partials), *sizes)
    join = Entry(SOURCE, "channels_last_affine", x.dtype, None)
    pointers = (partials, *operands, affine)
    plan.launch(join, samples * groups, (BLOCK, 1), pointers, channels, chunks, groups, *options)
    apply = Entry(SOURCE, "channels_last_apply", x.dtype, width)
    plan.launch(apply, strips * chunks, block, (x, affine, out), *sizes)


def _chunks(length: int, step: int, least_steps: int, wanted: int) -> tuple[int, int]:
    """The number and length of chunks of whole steps: at least `wanted`, where `length` has enough."""
    chunk_length = step * max(least_steps, length // (wanted * step))
    return ceil_div(length, chunk_length), chunk_length


def _columns(packs: int) -> int:
    """The power of two for a block's width that leaves the fewest threads without channels."""
    widths = (16, 8) if packs > 4 else (4, 2, 1)
    return min(widths, key=lambda columns: -packs % columns)


def _rule(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    conv_bias: torch.Tensor | None = None,
    embedding: torch.Tensor | None = None,
) -> Rule:
    dims = "n" + " _" * (x.ndim - 1)
    vectors = ["_" for value in (weight, bias, conv_bias) if value is not None]
    return Rule(f"{', '.join([dims, *vectors, *[dims] * (embedding is not None)])} -> {dims}")


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    # Wide and narrow packs, in groups that are cut into chunks and in groups that are not.
    for shape in ((1, 24, 48, 48), (2, 24, 4, 4), (2, 6, 29, 29)):
        x, weight, bias = draw(*shape) * 2 + 1, draw(shape[1]), draw(shape[1])
        added = draw(shape[1]), draw(*shape[:2], 1, 1)
        yield x, 2, weight, bias, 1e-5, *added
        yield x.contiguous(memory_format=torch.channels_last), 2, weight.float(), bias.float(), 1e-5, *added


KERNEL = Kernel(
    SOURCE, check=_check, reference=reference, launch=_launch, fake=_fake, rule=_rule, samples=_samples
)

"""Ops that copy elements to new places, and the backward ops of views."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from globalmode.rules.factors import aligned, keeps_sums, names, resized, wrap_dim
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import declare, rule_for


def _joins_exactly(parts: Sequence[Tensor]) -> list[range]:
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return [range(len(parts))] if all(keeps_sums(part.dtype, dtype) for part in parts) else []


@rule_for("cat.default")
def cat(parts: Sequence[Tensor], dim: int) -> Rule:
    ndim = max(part.ndim for part in parts)
    dims = names(ndim, unsplit=[dim])
    # A tensor of shape (0,) may stand beside any other.
    inputs = [dims if part.ndim == ndim else [UNSPLIT] for part in parts]
    return Rule((inputs, [dims]), linear=_joins_exactly(parts))


@rule_for("stack")
def stack(parts: Sequence[Tensor], dim: int) -> Rule:
    dims = names(parts[0].ndim)
    at = wrap_dim(dim, len(dims) + 1)
    return Rule(([dims] * len(parts), [[*dims[:at], UNSPLIT, *dims[at:]]]), linear=_joins_exactly(parts))


@rule_for("repeat")
def repeat(x: Tensor, repeats: Sequence[int]) -> Rule:
    new = len(repeats) - x.ndim
    dims = names(x.ndim, unsplit=[dim for dim, times in enumerate(repeats[new:]) if times != 1])
    return Rule(([dims], [[UNSPLIT] * new + dims]))


@rule_for("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Rule:
    return aligned(x, unsplit=dims, linear=True)


@rule_for("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Rule:
    return aligned(x, unsplit=dims or range(x.ndim), linear=True)


@rule_for("rot90")
def rot90(x: Tensor, turns: int, dims: Sequence[int]) -> Rule:
    return aligned(x, unsplit=dims, linear=True)


declare("tril tril_ triu triu_", "... _ _ -> ... _ _", linear=[[0]])
declare("pixel_shuffle pixel_unshuffle", "... _ _ _ -> ... _ _ _")
declare("channel_shuffle", "n _ ... -> n _ ...")


@rule_for("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[int], value: Any) -> Rule:
    padded = [-1 - at // 2 for at, width in enumerate(pad) if width]
    return aligned(x, unsplit=padded, linear=value == 0)


def _diagonal(ndim: int, dim1: int, dim2: int) -> tuple[list[str], list[str]]:
    """The names of a tensor and of its diagonal."""
    dims = names(ndim, unsplit=[dim1, dim2])
    return dims, [*(name for name in dims if name != UNSPLIT), UNSPLIT]


def _selection(ndim: int, dim: int) -> tuple[list[str], list[str]]:
    """The names of a tensor and of one slice of it, less that dimension."""
    dims = names(ndim, unsplit=[dim])
    return dims, [name for name in dims if name != UNSPLIT]


@rule_for("diag_embed")
def diag_embed(x: Tensor, offset: int, dim1: int, dim2: int) -> Rule:
    dims, diagonal = _diagonal(x.ndim + 1, dim1, dim2)
    return Rule(([diagonal], [dims]))


def _written(x: Tensor, source: Tensor, dims: Sequence[str], part: Sequence[str]) -> Rule:
    return Rule(([dims, part], [dims]), linear=[[0, 1]] if keeps_sums(source.dtype, x.dtype) else [])


@rule_for("slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, dim: int, *_: Any) -> Rule:
    dims = names(x.ndim, unsplit=[dim])
    return _written(x, source, dims, dims)


@rule_for("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Rule:
    return _written(x, source, *_selection(x.ndim, dim))


@rule_for("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Rule:
    return _written(x, source, *_diagonal(x.ndim, dim1, dim2))


def _spread(shape: Sequence[int], dims: Sequence[str], part: Sequence[str]) -> Rule:
    """The gradient of a view, put into zeros of its base's shape."""
    return Rule(([part], [dims]), linear=[[0]], resize=resized("input_sizes", shape, dims))


@rule_for("slice_backward")
def slice_backward(grad: Tensor, shape: Sequence[int], dim: int, *_: Any) -> Rule:
    # A slice of everything leaves its dimension as it is.
    dims = names(len(shape), unsplit=[dim] if grad.shape[dim] != shape[dim] else [])
    return _spread(shape, dims, dims)


@rule_for("select_backward")
def select_backward(grad: Tensor, shape: Sequence[int], dim: int, index: int) -> Rule:
    return _spread(shape, *_selection(len(shape), dim))


@rule_for("diagonal_backward")
def diagonal_backward(grad: Tensor, shape: Sequence[int], offset: int, dim1: int, dim2: int) -> Rule:
    return _spread(shape, *_diagonal(len(shape), dim1, dim2))


@rule_for("unfold_backward")
def unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Rule:
    dims = names(len(shape), unsplit=[dim])
    return _spread(shape, dims, [*dims, UNSPLIT])

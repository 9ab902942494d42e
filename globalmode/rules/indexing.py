"""Reading by index: embeddings, `x[indices]`, `index_select` and `gather`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from globalmode.rules.factors import broadcast_to, names, tensors, whole, wrap_dim
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for


@rule_for("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Rule:
    dims = names(indices.ndim)
    return Rule(([[UNSPLIT, "e"], dims], [[*dims, "e"]]), batch=dims[0] if dims else None)


@rule_for("embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Rule:
    # An index's frequency is counted over the whole batch.
    dims = whole(indices) if by_frequency else names(indices.ndim)
    return Rule(([[*dims, "e"], dims], [[UNSPLIT, "e"]]), sums=names(indices.ndim))


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@dataclass(frozen=True)
class Subscript:
    """The names in `x[indices]`: of x, of the shape that the indices broadcast to, and of the result."""

    source: list[str]
    picks: list[str]
    result: list[str]

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None], *, split_picks: bool) -> "Subscript":
        indexed: list[int] = []
        at = 0
        for index in indices:
            span = index.ndim if index is not None and is_mask(index) else 1
            indexed += range(at, at + span) if index is not None else []
            at += span
        ndim = max((1 if is_mask(index) else index.ndim for index in tensors(indices)), default=0)
        picks = names(ndim, prefix="i") if split_picks else [UNSPLIT] * ndim
        source = names(x.ndim, unsplit=indexed)
        rest = [name for name in source if name != UNSPLIT]
        # As in NumPy, adjacent indices are replaced in place, and scattered ones go to the front.
        start = indexed[0] if indexed and indexed[-1] - indexed[0] + 1 == len(indexed) else 0
        return Subscript(source, picks, [*rest[:start], *picks, *rest[start:]])


@rule_for("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Rule | None:
    if any(map(is_mask, indices)):
        return None
    subscript = Subscript.of(x, indices, split_picks=True)
    inputs = [subscript.source, *(broadcast_to(index, subscript.picks) for index in tensors(indices))]
    return Rule((inputs, [subscript.result]), linear=[[0]])


@rule_for("index_select.default")
def index_select(x: Tensor, dim: int, index: Tensor) -> Rule:
    picks = "i" if x.ndim and index.ndim else UNSPLIT
    dims = names(x.ndim, unsplit=[dim])
    result = [picks if at == wrap_dim(dim, x.ndim) else name for at, name in enumerate(dims)]
    return Rule(([dims, [picks] * index.ndim], [result]), linear=[[0]])


def matched(dim: int, *operands: Tensor) -> list[list[str]]:
    """Names for operands that are walked together along `dim`, each counting from its own start.

    A dimension in which their sizes differ is never split, or ranks would cut them at different places.
    """
    ndim = operands[0].ndim
    if any(operand.ndim != ndim for operand in operands):
        return [whole(operand) for operand in operands]
    unequal = [at for at in range(ndim) if len({operand.shape[at] for operand in operands}) > 1]
    return [names(ndim, unsplit=[dim, *unequal])] * len(operands)


@rule_for("gather.default")
def gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Rule:
    inputs = matched(dim, x, index)
    return Rule((inputs, [inputs[1]]), linear=[[0]])


@rule_for("take")
def take(x: Tensor, index: Tensor) -> Rule:
    dims = names(index.ndim)
    return Rule(([whole(x), dims], [dims]), linear=[[0]])

"""Small helpers that the families of rules build their patterns from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.rules.rule import UNSPLIT, Rule


def tensors(*arguments: Any) -> list[Tensor]:
    """The operands among some arguments: lists flattened, all else left out."""
    found: list[Tensor] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += tensors(*argument)
    return found


def wrap_dim(dim: int, ndim: int) -> int:
    """A dimension counted from the front. As in torch, 0 and -1 are valid on a 0-d tensor."""
    return dim % max(ndim, 1)


def names(ndim: int, unsplit: Iterable[int] = (), prefix: str = "d") -> list[str]:
    """A factor of its own for each dimension, except those that are never split.

    >>> names(3, unsplit=[-1])
    ['d0', 'd1', '_']
    """
    kept = {wrap_dim(dim, ndim) for dim in unsplit}
    return [UNSPLIT if dim in kept else f"{prefix}{dim}" for dim in range(ndim)]


def only(ndim: int, dim: int, name: str) -> list[str]:
    """Dimensions that all are never split but one.

    >>> only(3, 0, "n")
    ['n', '_', '_']
    """
    return [name if at == wrap_dim(dim, ndim) else UNSPLIT for at in range(ndim)]


def whole(x: Tensor) -> list[str]:
    return [UNSPLIT] * x.ndim


def broadcast_to(x: Tensor, dims: Sequence[str]) -> Sequence[str]:
    """The names of an operand that is broadcast against `dims`."""
    return dims[len(dims) - x.ndim :]


def factors(dims: Iterable[str]) -> list[str]:
    return [name for name in dims if name != UNSPLIT]


def wanted(results: Iterable[Sequence[str]], mask: Iterable[bool]) -> list[Sequence[str]]:
    """The results that a backward op's `output_mask` asks for."""
    return [dims for dims, is_wanted in zip(results, mask) if is_wanted]


def elementwise(operands: int, *, results: int = 1, linear: bool = False) -> Rule:
    """Operands that broadcast against each other; with `linear`, all may be partial together."""
    return Rule(([["..."]] * operands, [["..."]] * results), linear=[range(operands)] if linear else [])


def aligned(*operands: Tensor, unsplit: Iterable[int], results: int = 1, linear: bool = False) -> Rule:
    """Operands and results that match dimension by dimension, except along those that are never split."""
    dims = names(operands[0].ndim, unsplit)
    return Rule(([dims] * len(operands), [dims] * results), linear=[range(len(operands))] if linear else [])


def resized(
    argument: str, shape: Sequence[int], dims: Sequence[str]
) -> Callable[[Mapping[str, int]], Mapping[str, Any]]:
    """A rule's `resize` for an argument that spells out the shape of `dims`."""
    return lambda sizes: {argument: [sizes.get(name, size) for name, size in zip(dims, shape)]}


def keeps_sums(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether casting the terms of a partial sum gives the cast of their sum.

    Integer terms may have wrapped around, so they keep their type.
    """
    if source == target:
        return source != torch.bool
    inexact = all(
        (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1 for dtype in (source, target)
    )
    return inexact and torch.promote_types(source, target) == target

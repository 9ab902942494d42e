"""Registering decompositions."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from globalmode._torch import Op
from globalmode.rules.table import aten

F = TypeVar("F", bound=Callable[..., Any])

DECOMPOSITIONS: dict[Op, Callable[..., Any]] = {}


def decomposes(names: str) -> Callable[[F], F]:
    """Register a decomposition of aten ops, named as for `rules.table.aten`."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(aten(names), function))
        return function

    return register


def decomposes_with_op(names: str) -> Callable[[F], F]:
    """As `decomposes`, for a function that takes the op before the op's arguments."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update({op: partial(function, op) for op in aten(names)})
        return function

    return register

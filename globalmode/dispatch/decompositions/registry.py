"""Registering decompositions."""

from collections.abc import Callable
from typing import Any, TypeVar

from globalmode.dispatch.steps import DECOMPOSITIONS
from globalmode.rules.table import aten

F = TypeVar("F", bound=Callable[..., Any])


def decomposes(names: str) -> Callable[[F], F]:
    """Register a decomposition of aten ops, named as for `rules.table.aten`."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(aten(names), function))
        return function

    return register

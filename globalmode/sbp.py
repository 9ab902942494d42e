"""How a tensor is laid out along one placement axis: split, broadcast or partial sum.

>>> split(0), broadcast, partial_sum
(split(0), broadcast, partial_sum)
"""

import operator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from globalmode.errors import LayoutError

__all__ = ["Sbp", "auto", "broadcast", "partial_sum", "split"]


@dataclass(frozen=True, slots=True)
class Sbp:
    """The layout along one axis. `dim` is the split dimension, and None for the other kinds."""

    kind: Literal["broadcast", "split", "partial_sum", "auto"]
    dim: int | None = None

    def __repr__(self) -> str:
        return f"split({self.dim})" if self.kind == "split" else self.kind

    def __call__(self, *args: object) -> "Sbp":
        """OneFlow code also writes `sbp.broadcast()`."""
        if args:
            raise TypeError(
                f"sbp.{self} takes no arguments, but got {', '.join(map(repr, args))}. "
                f"Write sbp.{self} alone, and a tuple for several axes."
            )
        return self


def split(dim: int) -> Sbp:
    """Each rank holds a slice of dimension `dim`; a negative one counts from the end."""
    with suppress(TypeError):
        if not isinstance(dim, bool):
            return Sbp("split", operator.index(dim))
    raise LayoutError(f"sbp.split() takes a dimension, not {dim!r}. Use sbp.split(0) for the batch.")


broadcast = Sbp("broadcast")
"""Each rank holds the whole value."""

partial_sum = Sbp("partial_sum")
"""The value is the sum of what the ranks hold."""

auto = Sbp("auto")
"""For `global_mode` only: values stay whole until heavy work splits their batch."""

"""A device type and a grid of ranks."""

import math
import operator
from collections import Counter
from typing import Any

from globalmode.errors import PlacementError
from globalmode.layouts.naming import naming


class Placement:
    """Which ranks hold a tensor, on which type of device. Made by `globalmode.placement`.

    >>> grid = Placement("cpu", [[0, 1], [2, 3]])
    >>> grid.shape, grid.coordinate(2)
    ((2, 2), (1, 0))
    """

    __slots__ = ("_hash", "_positions", "flat", "is_regrouped", "shape", "type")

    def __init__(self, type: str, ranks: Any, is_regrouped: bool = False) -> None:
        self.type = type
        self.is_regrouped = is_regrouped
        """Whether `in_rows` made it. The user has not asked for its axes, and need not name both."""
        with naming("placement"):
            self.shape, self.flat = _read_grid(ranks, ranks)
        self._positions = {rank: position for position, rank in enumerate(self.flat)}
        if len(self._positions) != len(self.flat):
            repeated = next(rank for rank, count in Counter(self.flat).items() if count > 1)
            raise PlacementError(
                f"placement(): rank {repeated} is repeated in ranks={ranks!r}. List each rank once."
            )
        self._hash = hash((type, self.shape, self.flat))

    @property
    def ranks(self) -> list[Any]:
        """The ranks as nested lists, one level per axis."""
        grid: list[Any] = list(self.flat)
        for size in reversed(self.shape[1:]):
            grid = [grid[start : start + size] for start in range(0, len(grid), size)]
        return grid

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        """The rank's index along each axis, or None if it is not in the placement."""
        position = self._positions.get(rank)
        if position is None:
            return None
        return tuple(position // math.prod(self.shape[axis + 1 :]) % n for axis, n in enumerate(self.shape))

    def with_type(self, type: str) -> "Placement":
        return self if type == self.type else Placement(type, self.ranks, self.is_regrouped)

    def in_rows(self, count: int) -> "Placement":
        """The same ranks as a grid of `count` rows."""
        length = len(self.flat) // count
        return Placement(self.type, [self.flat[row * length :][:length] for row in range(count)], True)

    def same_ranks(self, other: "Placement") -> bool:
        return self.shape == other.shape and self.flat == other.flat

    def __contains__(self, rank: int) -> bool:
        return rank in self._positions

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Placement) and self.type == other.type and self.same_ranks(other)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.type, self.ranks, self.is_regrouped)

    def __repr__(self) -> str:
        return f"placement({self.type!r}, ranks={self.ranks})"


def _read_grid(node: Any, whole: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the row-major ranks of nested lists."""
    if hasattr(node, "tolist"):
        node = node.tolist()
    if isinstance(node, list | tuple | range):
        if not node:
            raise PlacementError(
                f"ranks={whole!r} has an empty list. Name a rank, or leave ranks out for all."
            )
        rows = [_read_grid(child, whole) for child in node]
        if any(shape != rows[0][0] for shape, _ in rows):
            raise PlacementError(f"ranks={whole!r} is ragged. Give every row the same length.")
        return (len(rows), *rows[0][0]), tuple(rank for _, ranks in rows for rank in ranks)
    if node is whole:
        raise PlacementError(f"ranks={whole!r} is not a list. Write, for example, ranks=[0, 1].")
    if isinstance(node, bool) or not hasattr(node, "__index__") or node < 0:
        raise PlacementError(f"{node!r} in ranks={whole!r} is not a rank. Ranks are integers from 0 up.")
    return (), (operator.index(node),)

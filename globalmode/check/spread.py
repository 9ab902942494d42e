"""How far each of a script's values moves in one process when only its rounding changes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

FACTOR = 10
"""A few runs are a small sample, so the ranks may be this many times further off than any of them."""
LARGEST_GAP = 0.1
"""Past this, rounding would hide real faults too, and excuses nothing."""


class Spread:
    """Gaps are |a - b| / (1 + |a|). A place is one tensor or printed number; a series, its earlier values."""

    def __init__(self) -> None:
        self._gaps: dict[Hashable, float] = {}
        self._so_far: dict[Hashable, float] | None = None
        self.largest_excused = 0.0

    @property
    def largest(self) -> float:
        return max(self._gaps.values(), default=0.0)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The comparisons in here are of a run that is known to differ by rounding alone."""
        self._so_far = {}
        try:
            yield
        finally:
            self._so_far, self.largest_excused = None, 0.0

    def covers(self, place: Hashable, series: Hashable, gap: float) -> bool:
        if self._so_far is not None:
            # One number may come out close by chance, so it takes over the largest gap before it.
            so_far = self._so_far[series] = max(self._so_far.get(series, 0.0), gap if gap < 1 else 1.0)
            if so_far > self._gaps.get(place, 0.0):
                self._gaps[place] = so_far
            return True
        if not 0 < gap <= min(FACTOR * self._gaps.get(place, 0.0), LARGEST_GAP):
            return False
        self.largest_excused = max(self.largest_excused, gap)
        return True


class WidestSpread(Spread):
    """Excuses all that any spread could."""

    def covers(self, place: Hashable, series: Hashable, gap: float) -> bool:
        return gap <= LARGEST_GAP

"""A dictionary for hot paths that cannot grow for ever."""

from itertools import islice
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(dict[K, V]):
    """Reads are a plain `dict.get`. When it is full, the older half goes."""

    limit = 4096

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self.limit:
            for old in list(islice(self, self.limit // 2)):
                self.pop(old, None)
        self[key] = value
        return value

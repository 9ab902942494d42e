"""The numbers by which followers know the leader's objects."""

import itertools
from collections import deque
from typing import Any
from weakref import ref

RESULTS = 1 << 32
"""A command's results are numbered from its own number on, so numbers are handed out this far apart."""


class _Entry(ref[Any]):
    __slots__ = ("key", "note", "number")
    key: int
    note: Any
    number: int


class Handles:
    """A follower keeps what has a number until the leader's object dies."""

    def __init__(self) -> None:
        self.new_number = itertools.count(RESULTS, RESULTS).__next__
        self._entries: dict[int, _Entry] = {}
        self._dead: deque[_Entry] = deque()  # Its `append` runs no Python, in which a Ctrl-C would be lost.
        self._freed: list[int] = []

    def number_of(self, value: object, note: Any = None) -> int | None:
        """The object's number, if it was given one with an equal `note`."""
        entry = self._entries.get(id(value))
        return entry.number if entry is not None and entry() is value and entry.note == note else None

    def add(self, value: object, number: int, note: Any = None) -> int:
        self.remove(value)
        entry = self._entries[id(value)] = _Entry(value, self._dead.append)
        entry.key, entry.number, entry.note = id(value), number, note
        return number

    def remove(self, value: object) -> None:
        if (entry := self._entries.pop(id(value), None)) is not None:
            self.free(entry.number)

    def free(self, number: int) -> None:
        self._freed.append(number)

    def take_freed(self) -> list[int]:
        freed, self._freed = self._freed, []
        while self._dead:
            entry = self._dead.popleft()
            if self._entries.get(entry.key) is entry:
                freed.append(self._entries.pop(entry.key).number)
        return freed

"""A record of what the router does, for those who must know what a call consisted of."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """An op that ran by a `Step`. Views leave no entry; anything else leaves one whose `step` is None."""

    op: Any
    args: Any = ()
    kwargs: Any = None
    step: Any = None
    result: Any = None


class _Current(threading.local):
    tape: list[Entry] | None = None


current = _Current()


def mark(op: Any) -> None:
    """Note an op that cannot simply be repeated on pieces."""
    if current.tape is not None:
        current.tape.append(Entry(op))


@contextmanager
def recording() -> Iterator[list[Entry]]:
    outer, tape = current.tape, list[Entry]()
    current.tape = tape
    try:
        yield tape
    finally:
        current.tape = outer
        if outer is not None:
            outer += tape

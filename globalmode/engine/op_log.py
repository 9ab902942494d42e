"""A log of the aten ops that one call came to, from which `locality` tells whether it can run on pieces."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class LoggedOp(NamedTuple):
    """`decision` is None for an op that did not run by its rule. Views are not logged."""

    op: Any
    args: Any = ()
    kwargs: Any = None
    decision: Any = None


class _Current(threading.local):
    log: list[LoggedOp] | None = None


current = _Current()


def mark(op: Any) -> None:
    """Note an op that cannot simply be repeated on pieces."""
    if current.log is not None:
        current.log.append(LoggedOp(op))


@contextmanager
def recording() -> Iterator[list[LoggedOp]]:
    outer, log = current.log, list[LoggedOp]()
    current.log = log
    try:
        yield log
    finally:
        current.log = outer
        if outer is not None:
            outer += log

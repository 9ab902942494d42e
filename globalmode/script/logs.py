"""Logging to files: one rank's handlers write, and the others' only render the message."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from globalmode.comm import world
from globalmode.script import one_rank, watching


def configure(function: Callable[..., Any], args: Any, kwargs: Any, place: str | None) -> Any:
    """Call something that makes file handlers, such as `basicConfig` or `dictConfig`, on every rank."""
    results: list[Any] = []

    def build(writes: bool) -> None:
        with one_rank.busy(), _new_handlers(opens=writes) as handlers:
            results.append(function(*args, **kwargs))
        for handler in handlers:
            handler.addFilter(_render)
            watching.unsettle(handler.baseFilename, handler)
            # The user's formatter now runs on one rank, so what it calls must not wait for the others.
            vars(handler)["emit"] = one_rank.busy()(handler.emit) if writes else lambda record: None

    if one_rank.can_meet():
        one_rank.run(function.__name__, lambda: build(writes=True), place)
    if not results:
        build(writes=not one_rank.can_meet() and world.rank() == 0)
    return results[0]


@contextmanager
def _new_handlers(*, opens: bool) -> Iterator[list[logging.FileHandler]]:
    """Collect the file handlers that are made, and keep them from opening their files if need be."""
    made: list[logging.FileHandler] = []
    original = logging.FileHandler.__init__

    def init(
        self: Any,
        filename: Any,
        mode: str = "a",
        encoding: Any = None,
        delay: bool = False,
        errors: Any = None,
    ) -> None:
        original(self, filename, mode, encoding, delay or not opens, errors)
        made.append(self)

    logging.FileHandler.__init__ = init  # type: ignore[method-assign]
    try:
        yield made
    finally:
        logging.FileHandler.__init__ = original  # type: ignore[method-assign]


def _render(record: logging.LogRecord) -> bool:
    """Formatting a global tensor is collective, so every rank does it, and exactly once."""
    # logging reports a message that does not fit its arguments when it emits it.
    with suppress(TypeError, ValueError, KeyError):
        record.msg, record.args = record.getMessage(), None
    return True

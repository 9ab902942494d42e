"""Holding Python's signal handlers back until a command is over, so that Ctrl-C leaves the ranks in step.

A notebook's kernel sets its handler anew for each cell, by a name that it has imported long before. So the
functions under `signal.signal` and `signal.getsignal` are replaced, and nobody sees the wrappers.
"""

import _signal  # type: ignore[import-not-found]
import functools
import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from globalmode.engine import commands


class _Postponed:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        commands.between_commands(functools.partial(self.handler, number, frame))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if type(handler) is _Postponed else handler


@functools.cache
def postpone_handlers() -> None:
    put, get = _signal.signal, _signal.getsignal

    def put_wrapped(number: int, handler: Any) -> Any:
        return _unwrapped(put(number, _Postponed(handler) if callable(handler) else handler))

    _signal.signal, _signal.getsignal = put_wrapped, lambda number: _unwrapped(get(number))
    with suppress(ValueError):  # Only the main thread may set handlers.
        for number in signal.valid_signals():
            if callable(handler := get(number)):
                put_wrapped(number, handler)

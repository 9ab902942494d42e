"""The launcher's handling of signals, which must never cut its cleaning up short."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from globalmode.launch.job import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclass
class Received:
    stops: list[int] = field(default_factory=list)
    suspend: bool = False


@contextmanager
def collected() -> Iterator[Received]:
    """Note signals instead of obeying them. Ranks have sessions of their own and miss the terminal's."""
    received = Received()
    with (
        _handling(STOP_SIGNALS, received.stops.append),
        _handling([signal.SIGTSTP], lambda _: setattr(received, "suspend", True)),
    ):
        yield received


@contextmanager
def postponed() -> Iterator[None]:
    with collected() as received:
        yield
    if received.stops:
        raise Interrupted(received.stops[0])


@contextmanager
def unwinding() -> Iterator[None]:
    """Make every stop signal an exception, as Ctrl-C is, so that temporary files go."""

    def interrupt(number: int) -> None:
        raise Interrupted(number)

    with _handling(STOP_SIGNALS, interrupt):
        yield


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in numbers}
    for number, old in before.items():
        if old != signal.SIG_IGN or number == signal.SIGINT:  # nohup keeps working
            signal.signal(number, lambda number, _: handler(number))
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)

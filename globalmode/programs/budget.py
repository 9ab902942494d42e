"""Recording has to pay for itself: it may add two seconds, and a tenth of the time that the run has taken.

It may also spend what replays have saved, and what a leader has lost for want of them.
"""

import time

FREE_SECONDS = 2.0
SHARE = 0.1
OUT_OF_TIME = "recording it would take more than its share of the run's time"

_start = time.perf_counter()
spent = earned = 0.0


def seconds_left() -> float:
    return FREE_SECONDS + SHARE * (time.perf_counter() - _start - spent) + earned - spent


def spend(seconds: float) -> None:
    global spent
    spent += seconds


def earn(seconds: float) -> None:
    global earned
    earned = max(earned + seconds, 0)

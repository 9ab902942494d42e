"""Letting one rank act for all.

Ranks meet before the action, so that none still reads what it changes, and after it, to learn the outcome.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import globalmode as gm
from globalmode.comm import objects, world
from globalmode.engine import commands

T = TypeVar("T")


class _Thread(threading.local):
    is_busy = is_collecting = False


_thread = _Thread()
has_ended = False
"""Whether the script is over. Its exit handlers run after the ranks have taken their leave."""
kept_for_slower_ranks: list[object] = []
"""Objects that the script has let go of, but that must outlive the next meeting: temporary folders."""
on_different_places: list[Callable[[Hashable], None]] = []
"""Told this rank's place when ranks turn out to act on different ones."""


def is_alone() -> bool:
    """Whether no other rank takes part: only one runs the script, or this code is inside `run` already."""
    return is_busy() or is_only_rank()


def is_only_rank() -> bool:
    return world.world_size() == 1 or world.is_led


def is_busy() -> bool:
    return _thread.is_busy or world.is_working_alone()


def is_cleaning_up() -> bool:
    """Whether this is an exit handler, or a finaliser that the garbage collector runs."""
    return has_ended or _thread.is_collecting or sys.is_finalizing()


def can_meet() -> bool:
    """Whether the other ranks come by this point too, in the same order."""
    if is_alone() or is_cleaning_up():
        return False
    return threading.current_thread() is threading.main_thread() and not world.in_worker()


def on_garbage_collection(phase: str, _: object) -> None:
    """Each rank collects at its own moments, so what finalisers do then cannot be done together."""
    _thread.is_collecting = phase == "start"


@contextmanager
def busy() -> Iterator[None]:
    """What happens in here is on behalf of an effect, and not another effect."""
    was_busy, _thread.is_busy = _thread.is_busy, True
    try:
        yield
    finally:
        _thread.is_busy = was_busy


def run(what: str, action: Callable[[], T], place: Hashable = None) -> T:
    """Run `action` on the first of the ranks that name the same `place`, and give them all its outcome.

    An error is raised on every rank, whichever place it came from.
    """
    with busy():
        commands.compare(f"{what}, to happen once")
        places = objects.all_gather_object(place)
        kept_for_slower_ranks.clear()
        actor = places.index(place)
        is_actor = actor == world.rank()
        value: Any = None
        error = packed = None
        if is_actor:
            try:
                with gm.global_mode(False):
                    value = action()
                    packed = False, pickle.dumps(value)
            except (Exception, SystemExit) as raised:
                error, packed = raised, (True, _pack_error(raised))
        outcomes = objects.all_gather_object(packed)
        if error is not None:
            raise error
        for failed, data in filter(None, outcomes):
            if failed:
                raise pickle.loads(data)
        if places.count(place) < len(places):
            for listener in on_different_places:
                listener(place)
        with gm.global_mode(False):
            return value if is_actor else pickle.loads(outcomes[actor][1])  # type: ignore[no-any-return]


def _pack_error(error: BaseException) -> bytes:
    """The error itself, or failing that one of the nearest class that survives the trip."""
    for kind in (None, *type(error).__mro__):
        try:
            data = pickle.dumps(error if kind is None else kind(str(error)))
            pickle.loads(data)
        except Exception:
            continue
        return data
    raise AssertionError("BaseException always pickles")

"""Objects that live on one rank: a running program, a temporary folder, an event log, a database."""

import operator
import pickle
from collections.abc import Callable, Hashable
from typing import Any

from globalmode.comm.source_lines import caller
from globalmode.errors import GlobalModeError
from globalmode.script import one_rank
from globalmode.script.gathering import Remote, whole


def call(what: str, function: Any, args: Any, kwargs: Any, place: Hashable, *, stays: bool = False) -> Any:
    """Call `function` on one rank. All get its result, or a handle to one that `stays` or cannot travel."""
    kept: list[Any] = []
    with whole((function, args, kwargs)) as (function, args, kwargs):

        def action() -> tuple[bool, Any]:
            value = function(*args, **kwargs)
            if not stays and _can_travel(value):
                return True, value
            kept.append(value)
            return False, None

        has_travelled, value = one_rank.run(what, action, place)
    return value if has_travelled else Handle(kept[0] if kept else None, what, place)


def _can_travel(value: object) -> bool:
    if callable(value) or hasattr(value, "__next__"):  # A copy would act on a copy.
        return False
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _absent(*args: Any, **kwargs: Any) -> None:
    """What a rank without the object finds for `close` or `cleanup`, when it can no longer ask."""


def _forwarded(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Handle", *args: Any, **kwargs: Any) -> Any:
        if one_rank.is_busy():
            return operation(self._target, *args, **kwargs)
        if one_rank.is_cleaning_up():
            return _absent if self._target is None else operation(self._target, *args, **kwargs)
        if not one_rank.can_meet():
            raise GlobalModeError(
                f"{caller()} uses the result of {self._what}, which lives on one rank, from a second thread "
                "or a worker process. Use it from the main thread, or mark the line that makes it "
                "`# globalmode: skip` to give each rank its own."
            )
        return call(self._what, operation, (self, *args), kwargs, self._place)

    return method


class Handle(Remote):
    """Whatever is done to a handle is done once, to the object, and all ranks get the outcome."""

    _what: str
    _place: Hashable

    def __init__(self, target: Any, what: str, place: Hashable) -> None:
        vars(self).update(_target=target, _what=what, _place=place)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Libraries probe for protocols, and not always on every rank.
            raise AttributeError(name)
        return _forwarded(getattr)(self, name)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        if kind is None or issubclass(kind, SystemExit):
            return _forwarded(lambda target: target.__exit__(kind, error, traceback))(self)
        # Perhaps only this rank has failed, and a meeting would bury its error under another.
        if self._target is not None:
            with one_rank.busy():
                self._target.__exit__(kind, error, traceback)
        return False

    def __repr__(self) -> str:
        return f"<handle to the result of {self._what}>"

    def __del__(self, keep: Callable[[object], None] = one_rank.kept_for_slower_ranks.append) -> None:
        keep(self._target)

    __enter__ = _forwarded(lambda target: target.__enter__())
    __call__ = _forwarded(operator.call)
    __setattr__ = _forwarded(setattr)
    __getitem__ = _forwarded(operator.getitem)
    __setitem__ = _forwarded(operator.setitem)
    __delitem__ = _forwarded(operator.delitem)
    __contains__ = _forwarded(operator.contains)
    __iter__ = _forwarded(iter)
    __next__ = _forwarded(next)
    __len__ = _forwarded(len)
    __bool__ = _forwarded(bool)
    __str__ = _forwarded(str)

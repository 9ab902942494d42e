"""Under a leader: giving the followers the function, and having them take items."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from globalmode.comm import world
from globalmode.errors import GlobalModeError
from globalmode.mapping import functions
from globalmode.mapping.references import reachable
from globalmode.mapping.task import Task
from globalmode.mapping.worker import Worker


class Handover:
    """For `session.lend_followers`. It is copied once, and followers keep their copies while it lives."""

    def __init__(self, task: Task, begin: Callable[[], None]) -> None:
        self._task, self.begin = task, begin

    def for_followers(self) -> tuple[Any, ...]:
        patches = functions.patches_in(self._task.referred_to)
        return _OnFollower, *functions.for_followers((self._task, patches)), world.link().timeout


class _OnFollower:
    def __init__(self, data: bytes, tensors: list[Tensor], timeout: float) -> None:
        (self._task, self._patches), self._timeout = functions.on_follower(data, tensors), timeout
        with functions.patched(self._patches):  # If that fails, the leader has to hear of it before `begin`.
            self._task.prepare(reachable(self._task.function))

    def begin(self) -> None:
        with functions.patched(self._patches):
            end = Worker(self._task, self._timeout).serve()
        if isinstance(end, GlobalModeError):
            world.link().broken = end

"""One call of `map`, as each process that runs the script sees it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from torch import Tensor

from globalmode.comm import agreement, objects, startup, world
from globalmode.comm.agreement import exceptions
from globalmode.convert import gather
from globalmode.errors import GlobalModeError, RankLostError, RankTimeoutError
from globalmode.mapping import functions
from globalmode.mapping.checkpoint import Checkpoint
from globalmode.mapping.coordinator import Coordinator
from globalmode.mapping.options import Options
from globalmode.mapping.references import instances, reachable
from globalmode.mapping.task import Task
from globalmode.mapping.worker import Worker
from globalmode.tensor import plain_marks
from globalmode.tensor.global_tensor import GlobalTensor


class Job:
    def __init__(self, function: Callable[[Any], Any], items: Iterable[Any], options: Options) -> None:
        startup.start()
        self._options, self._position = options, 0
        self._is_on_every_rank = world.world_size() > 1 and not world.is_led and not world.in_worker()
        if self._is_on_every_rank:
            agreement.note(f"gm.map() over {_summary(items, options)}")
        if instances(referred_to := reachable(function), GlobalTensor):
            referred_to = reachable(function := functions.with_whole_tensors(function))
        self._task = Task(function, referred_to)
        self._checkpoint = self._agree_on_seeds()
        items = gather(items) if isinstance(items, GlobalTensor) else items
        self._items = iter(items) if options.is_list else self._task.seeds.of_stream(items)
        is_finite = options.length is not None or not options.is_lazy
        if is_finite and instances(reachable(items), GlobalTensor):  # It takes all ranks to read those.
            self._items = iter(functions.with_whole_tensors(list(self._items)))

    def _agree_on_seeds(self) -> Checkpoint | None:
        seeds, folder = self._task.seeds, self._options.checkpoint
        checkpoint, shared = None, seeds.keys
        if folder is not None and not (self._is_on_every_rank and world.rank()):
            try:
                checkpoint = Checkpoint(folder, seeds.keys, self._task.referred_to)
                shared = checkpoint.keys
            except (GlobalModeError, OSError) as error:
                shared = error  # type: ignore[assignment]
        shared = objects.broadcast_object(shared) if self._is_on_every_rank else shared
        if isinstance(shared, Exception):
            raise shared
        seeds.keys = shared
        return checkpoint

    def results(self) -> list[Any]:
        """Not by way of `lazily`, in which an item's `StopIteration` would become another error."""
        results: list[Any] = []
        with closing(source := self._source()):
            try:
                while self._has_next(source):
                    results.append(self._next(source))
            except BaseException as error:
                self._attach(error, source, dict(enumerate(results)))
                raise
        return results

    def lazily(self) -> Iterator[Any]:
        with closing(source := self._source()):
            try:
                while self._has_next(source):
                    yield self._next(source)
            except GeneratorExit:
                raise
            except BaseException as error:
                self._attach(error, source, {})
                raise

    def _source(self) -> "Coordinator | _OtherRank":
        if self._is_on_every_rank and world.rank() and not world.in_worker():
            return _OtherRank(self._task)
        return Coordinator(self._task, self._items, self._options, self._checkpoint)

    def _has_next(self, source: "Coordinator | _OtherRank") -> bool:
        is_new = self._position not in source.results
        source.advance(self._position)
        if is_new and self._is_on_every_rank and not world.in_worker():
            # Items may have written to them, and differently on each rank.
            plain_marks.forget(instances(self._task.referred_to, Tensor))
        source.show(self._position)
        if self._position not in source.results and source.error is not None:
            if self._is_on_every_rank and isinstance(source.error, Exception):
                exceptions.mark_shared(source.error)
            raise source.error
        return self._position in source.results

    def _next(self, source: "Coordinator | _OtherRank") -> Any:
        result = self._task.codec.loads(source.results[self._position])
        del source.results[self._position]
        self._position += 1
        return result

    def _attach(
        self, error: BaseException, source: "Coordinator | _OtherRank", results: dict[int, Any]
    ) -> None:
        for position, data in sorted(source.results.items()):
            with suppress(Exception):
                results[position] = self._task.codec.loads(data)
        vars(error).setdefault("map_position", None)
        vars(error)["map_results"] = results


class _OtherRank:
    """A rank that runs the script but is not the first. It gets each result, and does not read the items."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.results: dict[int, bytes] = {}
        self.error: BaseException | None = None
        self._total: int | None = None

    def advance(self, wanted: int) -> None:
        if wanted in self.results or wanted == self._total or self.error is not None:
            return
        agreement.check()
        link = world.link()
        end = Worker(self._task, link.timeout, lambda result: self.results.update([result])).serve()
        if isinstance(end, GlobalModeError):
            self.error = link.broken = type(end)(f"{end} in gm.map.")
        elif end.error is not None:
            self.error, _ = self._task.codec.loads(end.error)
            if isinstance(self.error, RankLostError | RankTimeoutError):
                link.broken = self.error
        else:
            self._total = end.total

    def show(self, last: int) -> None:
        """The first rank does."""

    def close(self) -> None:
        """Nothing is under way between two calls of `advance`."""


def _summary(items: Any, options: Options) -> str:
    """For ranks to compare. A script that has dealt the items out by rank must not get the first rank's."""
    text = "a stream" if options.length is None else f"{options.length} items"
    if isinstance(items, list | tuple | range | set | dict) and {str, int}.issuperset(map(type, items)):
        text += f" with checksum {hashlib.blake2b(ascii(list(items)).encode(), digest_size=4).hexdigest()}"
    return text

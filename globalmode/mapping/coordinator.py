"""The first rank's main thread: read the items, take a share of them, and decide how the job ends."""

import math
import reprlib
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from tqdm import tqdm

from globalmode.cache import Cache
from globalmode.comm import agreement, tracing, world
from globalmode.comm.source_lines import caller
from globalmode.errors import GlobalModeError
from globalmode.leader import session
from globalmode.mapping import seeds
from globalmode.mapping.checkpoint import Checkpoint
from globalmode.mapping.dispatcher import Dispatcher
from globalmode.mapping.followers import Handover
from globalmode.mapping.options import Options
from globalmode.mapping.references import reachable
from globalmode.mapping.task import Outcome, Task
from globalmode.mapping.worker import End, Item

_QUEUED_ITEMS, _QUEUED_BYTES = 4096, 64 << 20
"""A list is queued this far, so that the other ranks have work for as long as an item of this one takes."""
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


class Coordinator:
    def __init__(
        self, task: Task, items: Iterator[Any], options: Options, checkpoint: Checkpoint | None
    ) -> None:
        self.results: dict[int, bytes] = {}
        self.total: int | None = None
        self.error: BaseException | None = None
        self._task, self._items, self._options, self._checkpoint = task, items, options, checkpoint
        self._dispatcher = Dispatcher(self._keep, self._report_loss)
        self._handover = Handover(task, self._dispatcher.open)
        self._read_count = self._shown_count = 0
        self._names: dict[int, str] = {}  # of the items that are not finished
        self._unshown: dict[int, Outcome] = {}
        self._failures: dict[int, Outcome | BaseException] = {}
        self._interruption: BaseException | None = None
        self._first_users: Cache[object, tuple[int, Any]] = Cache()  # of each generator
        self._line, self._warned = caller(), set[str]()
        self._began, self._loads = time.perf_counter(), dict[int, tuple[int, float]]()
        self._bar = tqdm(
            total=options.length,
            desc=options.progress if isinstance(options.progress, str) else "gm.map",
            unit="item",
            smoothing=0,
            mininterval=0.1 if sys.stderr is not None and sys.stderr.isatty() else 5,
            disable=not options.progress or world.in_worker(),
        )

    def advance(self, wanted: int) -> None:
        """Work until that result is there, or the job is over. Call it for each result, to keep ranks fed."""
        if self.error is not None:
            return
        is_in_step = self._has_others() and not world.is_led
        if is_in_step and (wanted in self.results or wanted == self.total):
            return
        if is_in_step:
            agreement.check()
            self._dispatcher.open()
        try:
            self._work(wanted, must_finish=is_in_step or not self._options.is_lazy)
            self._settle(must_close=is_in_step)
        except BaseException as error:
            self._interruption = error
            self._dispatcher.interrupt()
            try:
                self._settle(must_close=True)
            except BaseException:
                if self._dispatcher.is_open:
                    self._dispatcher.abandon()
                    _break_link(
                        GlobalModeError("gm.map was interrupted twice, and did not wait for the ranks.")
                    )
                raise

    def _has_others(self) -> bool:
        return world.world_size() > 1 and not world.in_worker()

    def _work(self, wanted: int, must_finish: bool) -> None:
        queue = self._dispatcher

        def is_enough() -> bool:
            is_idle = not queue.waiting and not queue.running and not self._may_read(wanted)
            return queue.is_stopped or is_idle or (not must_finish and wanted in self.results)

        while True:
            left = math.inf if self._options.length is None else self._options.length - self._read_count
            is_needed = not is_enough() and max(left, 0) + len(queue.waiting) > 1
            if is_needed and world.is_led and self._has_others() and not queue.is_open:
                session.lend_followers(self._handover)
            while self._may_read(wanted):
                self._read()
            if not self._options.is_lazy:
                self.show(math.inf)
            with queue.changed:
                if is_enough():
                    return
                if (item := queue.take()) is None and queue.running:
                    queue.changed.wait()
            if item is not None:
                self._run(item, wanted)

    def _run(self, item: Item, wanted: int) -> None:
        is_next = item.position == self._shown_count and (
            item.position == wanted or not self._options.is_lazy
        )
        outcome, error = self._task.run(*item, is_live=is_next or not self._has_others())
        self._dispatcher.finish(outcome)
        if error is not None:
            self._failures[item.position] = error  # with its own traceback
            if not isinstance(error, Exception):
                raise error

    # Reading

    def _may_read(self, wanted: int) -> bool:
        queue, options = self._dispatcher, self._options
        if self.total is not None or queue.is_stopped:
            return False
        ahead = options.read_ahead or (8 * world.world_size() if self._has_others() else 1)
        if options.is_lazy:
            return self._read_count < wanted + ahead
        has_room = len(queue.waiting) < _QUEUED_ITEMS and queue.waiting_bytes < _QUEUED_BYTES
        return len(queue.waiting) < ahead or (options.is_list and has_room)

    def _read(self) -> None:
        position = self._read_count
        try:
            # Where every rank runs the script, the others do not read along.
            with nullcontext() if world.is_led or not self._has_others() else self._task.alone():
                value = next(self._items, self)
                if value is self:
                    self.total = position
                    return
                item = Item(position, self._task.dumps(value, "item"))
                self._names[position] = _SHORT.repr(value)
        except Exception as error:  # The items before it still run, as in a loop.
            self.total, self._failures[position] = position, error
            return
        self._read_count += 1
        self._task.codec.learn(referred_to := reachable(value))
        for generator in seeds.generators_in(referred_to):
            self._note_user((id(generator), hash(seeds.state_of(generator))), position, generator)
        if self._checkpoint is None or (kept := self._checkpoint.find(item)) is None:
            self._dispatcher.add(item)
        else:
            self._dispatcher.finish(Outcome(position, None, kept))

    # Outcomes

    def _keep(self, outcome: Outcome) -> None:
        position = outcome.position
        self._unshown[position] = outcome
        if outcome.has_failed:
            self._failures[position] = outcome
            return
        self.results[position] = outcome.data
        if outcome.rank is not None:
            count, seconds = self._loads.get(outcome.rank, (0, 0.0))
            self._loads[outcome.rank] = count + 1, seconds + outcome.seconds
        try:
            if self._checkpoint is not None:
                self._checkpoint.keep(position, outcome.data)
        except OSError as error:
            self._failures[position], self._dispatcher.is_stopped = error, True
            return
        del self._names[position]
        with suppress(OSError, ValueError):  # Nobody reads stderr any more.
            if outcome.rank is None and not self._bar.disable:
                self._bar.initial += 1  # It does not count for the rate.
            self._bar.update()

    def _report_loss(self) -> None:
        assert self._dispatcher.lost is not None
        position, error = self._dispatcher.lost
        error.args = (f"{error} {'in gm.map' if position is None else f'at {self._name(position)}'}.",)
        if not world.is_led:  # The launcher may end this rank before its own item is over.
            with suppress(OSError, ValueError):
                self._bar.write(f"gm.map: {error}", file=sys.stderr)

    def show(self, last: float) -> None:
        """What the finished items up to that position have printed, and what is to be said about them."""
        while self._shown_count <= last and (outcome := self._unshown.pop(self._shown_count, None)):
            self._shown_count += 1
            outcome.output.show()
            for index in outcome.drawn:
                self._note_user(index, outcome.position)
            if outcome.changed is not None and self._has_others():
                self._warn(
                    "changed",
                    f"{outcome.changed} changed while gm.map ran. Each rank has its own, so a change reaches "
                    "only the later items of the same rank. Have the function return what it wants to keep.",
                )

    def _note_user(self, key: object, position: int, generator: Any = None) -> None:
        first, _ = self._first_users.get(key) or self._first_users.keep(key, (position, generator))
        if first != position:
            self._warn(
                "generator",
                f"items {first} and {position} of gm.map start from the same state of one generator, and so "
                "draw the same numbers. Give each item its own, or draw without one.",
            )

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn_explicit(text, UserWarning, *self._line)

    # Ending

    def _settle(self, must_close: bool) -> None:
        queue = self._dispatcher
        is_over = self.total is not None and not queue.waiting and not queue.running
        if queue.is_stopped or (is_over and self._failures):
            queue.drain()
            self.error = self.error or self._first_error()
            is_told = queue.is_open and not world.is_led
            queue.close(End(error=self._task.pack_error(self.error) if is_told else None))
            if queue.lost is not None:
                lost = _break_link(self.error if isinstance(self.error, GlobalModeError) else queue.lost[1])
                self.error.args = lost.args if type(lost) is type(self.error) else self.error.args
        elif is_over or must_close:
            queue.close(End(self.total))

    def _first_error(self) -> BaseException:
        """An interrupt, or a lost rank, or else the error that a loop would have met first."""
        position: int | None = min((position for position in self._failures if position >= 0), default=None)
        if self._interruption is not None:
            error = self._interruption
            position = next((at for at, failure in self._failures.items() if failure is error), None)
        elif self._dispatcher.lost is not None:
            position, error = self._dispatcher.lost
        elif isinstance(failure := self._failures[-1 if position is None else position], Outcome):
            error, trail = self._task.codec.loads(failure.data)
            error.add_note(f"On rank {failure.rank}:\n{trail}")
        else:
            error = failure
        where = "" if position is None else f" at {self._name(position)}"
        kept = "the error's .map_results" if self._checkpoint is None else self._checkpoint.folder
        finished = self._read_count - len(self._names.keys() - {self.total})
        error.add_note(
            f"gm.map stopped{where}. {finished} of the items had finished, and are kept in {kept}."
        )
        vars(error)["map_position"] = position
        return error

    def _name(self, position: int) -> str:
        return f"item {position}" + (f", {self._names[position]}" if position in self._names else "")

    def close(self) -> None:
        """Nobody wants more results. Items that are running finish, and go into the checkpoint."""
        self._dispatcher.is_stopped = True
        self._dispatcher.close()
        self._bar.close()
        if self._loads and not world.in_worker():
            tracing.emit(tracing.Mapped(self._loads, time.perf_counter() - self._began))
        if self._dispatcher.bytes_sent:
            tracing.record_collective("send", "items and results of gm.map", self._dispatcher.bytes_sent)
        if not self._dispatcher.is_open:  # They refer back to this, which would keep the function's models.
            del self._dispatcher, self._handover


def _break_link(error: GlobalModeError) -> GlobalModeError:
    """Under a leader this ends the followers, and gives the error with their fate."""
    world.link().broken = error
    return session.failure() if world.is_led else error

"""Running one item, the same way on any rank."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import guards, settings
from globalmode.comm import world
from globalmode.engine import commands
from globalmode.mapping import output
from globalmode.mapping.output import Output
from globalmode.mapping.pickling import Codec
from globalmode.mapping.references import instances, reachable, variables_of
from globalmode.mapping.seeds import Seeds
from globalmode.mode import ambient, global_mode
from globalmode.paths import PACKAGE

_PREPARED = ("referred_to", "codec", "_weights", "_before")


@dataclass
class Outcome:
    position: int
    rank: int | None
    """None if it comes from the checkpoint."""
    data: bytes = b""
    """The result or, if it has failed, the error."""
    has_failed: bool = False
    seconds: float = 0.0
    output: Output = field(default_factory=Output)
    drawn: list[int] = field(default_factory=list)
    """Which of `Seeds.listed` it has used."""
    changed: str | None = None
    """Something outside the function that is no longer as it was at the call of `map`."""


class Task:
    """The function, with the state that all of its calls start from."""

    def __init__(self, function: Callable[[Any], Any], referred_to: list[Any]) -> None:
        self.function, self.seeds = function, Seeds(referred_to)
        self._settings, self._log_levels = settings.current(), output.log_levels()
        block, devices = ambient.surroundings()
        self._is_in_block, self._default_devices = block is not None, devices
        self.prepare(referred_to)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _PREPARED}

    def prepare(self, referred_to: list[Any]) -> None:
        """Each rank does this for its own copy of the function."""
        self.referred_to, self.codec = referred_to, Codec(referred_to)
        self._weights = instances(referred_to, nn.Parameter)
        self._before = self._visible_state()

    def run(
        self, position: int, data: bytes, *, is_live: bool = False
    ) -> tuple[Outcome, BaseException | None]:
        """A live item prints at once. This raises nothing, but for an interrupt that just misses the item."""
        outcome, began = Outcome(position, world.rank()), time.perf_counter()
        try:
            with ExitStack() as stack:
                if not is_live:
                    stack.enter_context(outcome.output.capturing(self._log_levels))
                stack.enter_context(self.alone())
                stack.enter_context(self._as_at_the_call())
                item = self.codec.loads(data)
                self.codec.learn(reachable(item))
                with self.seeds.of_item(position, outcome.drawn):
                    result = self.function(item)
                outcome.data = self.dumps(result, "result")
        except BaseException as error:
            outcome.data, outcome.has_failed = self.pack_error(error), True
            return outcome, error
        now = self._visible_state()
        outcome.changed = next((name for name in now if now[name] != self._before.get(name)), None)
        outcome.seconds = time.perf_counter() - began
        return outcome, None

    def dumps(self, value: Any, what: str) -> bytes:
        try:
            return self.codec.dumps(value, is_item=what == "item")
        except Exception as error:
            error.add_note(f"Each {what} of gm.map has to be pickled, since it may go to another rank.")
            raise

    def pack_error(self, error: BaseException) -> bytes:
        """The error itself or else the nearest that survives pickling, with its traceback as text."""
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(PACKAGE)]
        trail = "".join(traceback.format_list(frames)).rstrip()
        # Many a class of the user's takes other arguments than those that it passes on to its base.
        bare = _Bare(type(error), error.args, vars(error))
        for candidate in error, bare, *(_Bare(kind, (str(error),), {}) for kind in type(error).__mro__):
            with suppress(Exception):
                data = self.codec.dumps((candidate, trail), is_item=False)
                if str(self.codec.loads(data)[0]) == str(error) or candidate not in (error, bare):
                    return data
        raise AssertionError("BaseException always pickles")

    @contextmanager
    def alone(self) -> Iterator[None]:
        """As plain PyTorch. Inside a block, "cuda:0" still means this rank's GPU."""
        block = global_mode(False) if self._is_in_block else nullcontext()
        is_in_step = world.world_size() > 1 and not world.is_led  # A leader refuses commands itself.
        guard = commands.intercepted(_refuse) if is_in_step else nullcontext()
        with world.working_alone(), guards.with_torch_function(), block, guard:
            yield

    @contextmanager
    def _as_at_the_call(self) -> Iterator[None]:
        """What an item changes of torch's settings ends with it, or the rank's next item would inherit it."""
        wanted, outer = self._settings, settings.current()
        settings.adopt(wanted, outer)
        try:
            with (
                torch.inference_mode(wanted.is_inference),
                torch.set_grad_enabled(wanted.has_grad),
                settings.keys_of(wanted),
                ambient.within(ambient.Surroundings(None, self._default_devices)),
            ):
                yield
        finally:
            settings.adopt(outer, settings.current())
            torch.clear_autocast_cache()

    def _visible_state(self) -> dict[str, Any]:
        """Enough to notice `results.append(y)`, `count += 1`, `out[i] = y` and a step of an optimizer."""
        with _torch.no_torch_function():
            state: dict[str, Any] = {"a model's weights": _torch.versions(self._weights)}
            for name, value in variables_of(self.function).items():
                if issubclass(type(value), Tensor):
                    state[repr(name)] = id(value), _torch.version(value)
                elif issubclass(type(value), list | dict | set):
                    state[repr(name)] = id(value), len(value)
                elif type(value) in (int, float, str):
                    state[repr(name)] = repr(value)
        return state


def _refuse(command: commands.Command) -> Any:
    """Even a command that sends nothing would leave this rank's global tensors unlike the others'."""
    if command.name not in ("compare", "report"):
        world.require_others()
        return command.run()


class _Bare:
    """Unpickles as an exception whose `__init__` has not run."""

    def __init__(self, kind: type[Any], args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_error, self._parts


def _bare_error(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error

"""A graph with its guards: making one from a call, and replaying it for another."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import guards
from globalmode.comm import tracing, world
from globalmode.engine import commands
from globalmode.errors import GlobalModeError
from globalmode.mode.block import Block, is_in_block
from globalmode.programs import budget
from globalmode.programs.capture.builder import Builder
from globalmode.programs.capture.recorder import Recorder, without_collection
from globalmode.programs.capture.state import Snapshot
from globalmode.programs.capture.symbols import is_symbol
from globalmode.programs.capture.tracer import Reads
from globalmode.programs.capture.trees import Arguments, Effects, copier
from globalmode.programs.graph import Refused
from globalmode.programs.replay import led
from globalmode.programs.replay.runner import Replayer
from globalmode.tensor.global_tensor import GlobalTensor, attributes_of
from globalmode.tensor.metadata import is_direct, spec_of

_TIME_TO_RECORD = 0.8  # of what the budget has left; the rest is for lowering


def exact_form(tensor: Tensor) -> tuple[Any, ...]:
    if isinstance(tensor, GlobalTensor):
        return spec_of(tensor), is_direct(tensor), tensor.requires_grad
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_conj()


def open_form(tensor: Tensor) -> tuple[Any, ...]:
    """`exact_form` without the sizes that are not split. Sizes of 0 and 1 stay, since they broadcast."""
    sizes = tuple([size if size < 2 else 2 for size in tensor.shape])
    stride = tensor.stride()
    order = tensor.is_contiguous() or tuple(sorted(range(len(sizes)), key=stride.__getitem__))
    if not isinstance(tensor, GlobalTensor):
        return sizes, order, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_conj()
    spec = spec_of(tensor)
    layout = spec.layout
    cuts = layout.placement, layout.sbp, layout.extents, spec.sharding.cycles, spec.lopsided, spec.bits
    return sizes, order, spec.dtype, cuts, is_direct(tensor), tensor.requires_grad


@dataclass(eq=False)
class Program:
    replayer: Replayer
    snapshot: Snapshot
    effects: Effects
    structure: tuple[Any, ...]
    """Of the arguments, with torch's settings."""
    forms: list[tuple[Any, ...]]
    open_forms: list[tuple[Any, ...]]
    numbers: list[str | None]
    """The numbers among the arguments. None stands for one that is left open."""
    seconds_op_by_op: float

    @property
    def is_dynamic(self) -> bool:
        return self.replayer.graph.is_dynamic

    def fits(self, call: "Call") -> bool:
        """Whether the arguments are of this program's kind. The state has yet to be checked."""
        if self.structure != call.structure:
            return False
        if not self.is_dynamic:
            return self.forms == call.forms and self.numbers == call.numbers
        return self.open_forms == call.open_forms and all(
            fixed is None or fixed == number for fixed, number in zip(self.numbers, call.numbers)
        )

    def replay(self, call: "Call") -> Any:
        arguments = call.arguments
        numbers = [number for number, fixed in zip(arguments.numbers, self.numbers) if fixed is None]
        replay, start = led.replay if world.is_led else commands.replay, time.perf_counter()
        outputs = replay(self.replayer, arguments.tensors + numbers)
        if not self.is_dynamic:  # Half of the gain, since the recorded call may have been a slow one.
            budget.earn((self.seconds_op_by_op - (time.perf_counter() - start)) / 2)
        return self.effects.apply(arguments.objects, outputs)


class Call:
    """One call of a module, taken apart. Make it with torch functions off."""

    def __init__(
        self, module: nn.Module, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.module, self.block, self.args, self.kwargs = module, block, args, kwargs
        self.arguments = arguments = Arguments(args, kwargs)
        if any(map(_has_attributes, arguments.tensors)):
            raise Refused("a tensor among its arguments has attributes of its own")
        modes = [mode.device for mode in _torch.function_modes() if guards.is_default_device_mode(mode)]
        self.structure = (
            arguments.structure,
            _torch.call_context(),
            torch.is_inference_mode_enabled(),
            _torch.kernel_choices(),
            is_in_block(),
            modes,
        )
        try:
            self.forms = list(map(exact_form, arguments.tensors))
        except (RuntimeError, ValueError):
            raise Refused("a tensor among its arguments is not dense") from None
        self.numbers: list[str | None] = list(map(repr, arguments.numbers))
        self._open_forms: list[tuple[Any, ...]] | None = None

    @property
    def open_forms(self) -> list[tuple[Any, ...]]:
        if self._open_forms is None:
            self._open_forms = list(map(open_form, self.arguments.tensors))
        return self._open_forms


class Recording:
    """An ordinary call under watch. Afterwards it has a `program`, a `refusal`, or neither.

    It has neither if the call read something that `reads` did not name before, since that was not looked at
    in time to tell whether the call changed it. The next recording can.
    """

    def __init__(self, call: Call, reads: Reads, known: Sequence[Snapshot]) -> None:
        self.call, self.reads = call, reads
        self.program: Program | None = None
        self.refusal: str | None = None
        self.seconds = 0.0
        self._known = known

    @without_collection()
    def run(self) -> Any:
        call, start = self.call, time.perf_counter()
        function, seconds = guards.module_call(call.module), budget.seconds_left() * _TIME_TO_RECORD
        builder, snapshot = Builder(call.block, is_dynamic=False), None
        with self._refusable(), _torch.no_torch_function():
            snapshot = self._snapshot()
            contents, self._copy = call.arguments.contents(), copier((call.args, call.kwargs), call.arguments)
            builder.set_inputs(call.arguments.tensors, ())
        if self.refusal is not None:
            budget.spend(time.perf_counter() - start)
            return function(*call.args, **call.kwargs)
        recorder = Recorder(self.reads, None if snapshot is None else builder, seconds)
        try:
            result = recorder.run(function, call.args, call.kwargs)
            self.refusal, self._transcript = recorder.refusal, builder.transcript
            if self.refusal is None and snapshot is not None and snapshot.reads_size == self.reads.size:
                with self._refusable():
                    self.program = self._program(recorder, snapshot, result, call.arguments, contents)
        finally:
            recorder.release()
            self.seconds = time.perf_counter() - start
            budget.spend(self.seconds - recorder.seconds_in_ops)
        return result

    @contextmanager
    def _refusable(self) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            self.refusal = str(refused)

    def _snapshot(self) -> Snapshot | None:
        module, roots = self.call.module, self.call.arguments.roots
        for known in self._known:
            is_complete = known.reads_size == self.reads.size and known.ids.issuperset(map(id, roots))
            if is_complete and known.change(module) is None:
                return known
        return Snapshot(module, roots, self.reads) if self.reads.codes else None

    def _program(
        self, recorder: Recorder, snapshot: Snapshot, result: Any, arguments: Arguments, contents: Any
    ) -> Program:
        call, builder, given = self.call, recorder.builder, (*arguments.tensors, *arguments.objects)
        assert builder is not None
        with _torch.no_torch_function():
            if (changed := snapshot.change(call.module)) is not None:
                raise Refused(f"it changes {changed}")
            for code in recorder.codes:
                if id(code) not in snapshot.codes:
                    raise Refused(f"it runs {code.co_qualname}, and no guard can tell where that comes from")
            effects = Effects(result, arguments.objects, contents, _is_leaf, snapshot.ids - {id(call.module)})
            leaves, effects.leaves = effects.leaves, []
            builder.set_outputs(leaves)
            if not snapshot.tensors.keys() >= set(map(id, builder.state)):
                raise Refused("it uses a tensor that no torch function made, as from_numpy does")
            if snapshot.holds_any(arguments.tensors, arguments.objects):
                raise Refused("one of its arguments is also an attribute or a global that it reads")
            if recorder.took_address_of(given):
                raise Refused("it takes the id() of an argument")
            made = [t for t in (*leaves, *given) if isinstance(t, Tensor) and id(t) not in snapshot.tensors]
            if any(map(_has_attributes, made)):
                raise Refused("it sets an attribute of a tensor")
            replayer = Replayer(builder.graph, builder.state, type(call.module).__name__)
            if world.is_led:
                led.check(replayer)
        numbers = [None if is_symbol(number) else repr(number) for number in arguments.numbers]
        forms = call.structure, call.forms, call.open_forms
        return Program(replayer, snapshot, effects, *forms, numbers, recorder.seconds_in_ops)

    @without_collection()
    def rehearse(self, earlier: Program) -> Program | None:
        """Make the call once more, on a copy of its arguments and with symbols for its sizes.

        Numbers among the arguments that were others for the `earlier` program become symbols too. Symbols are
        not quite ints, so nothing of this call is kept but its graph, and that only if it did what the real
        call did. All ranks rehearse together.
        """
        call, program, start = self.call, self.program, time.perf_counter()
        assert program is not None
        builder = Builder(call.block, is_dynamic=True)
        recorder = Recorder(self.reads, builder, math.inf)
        numbers = [
            number if old == new else builder.algebra.symbol(number)
            for number, old, new in zip(call.arguments.numbers, earlier.numbers, call.numbers)
        ]
        states = [(generator, generator.get_state()) for generator in program.replayer.generators]
        try:
            with _torch.no_torch_function():
                args, kwargs = self._copy(numbers)
                arguments = Arguments(args, kwargs)
                contents = arguments.contents()
                builder.set_inputs(arguments.tensors, arguments.numbers)
            with tracing.only():
                result = recorder.run(guards.module_call(call.module), args, kwargs)
            is_guarded = recorder.refusal is None and program.snapshot.reads_size == self.reads.size
            if not is_guarded or builder.transcript != self._transcript:
                return None
            dynamic = self._program(recorder, program.snapshot, result, arguments, contents)
            return dynamic if dynamic.effects.is_like(program.effects) else None
        except GlobalModeError:
            raise
        except Exception:
            return None
        finally:
            recorder.release()
            program.snapshot.restore()
            for generator, state in states:
                generator.set_state(state)
            budget.spend(time.perf_counter() - start)


def _has_attributes(tensor: Tensor) -> bool:
    attributes = attributes_of(tensor)
    return bool(attributes) and not all(map(guards.is_compiler_hint, attributes))


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor) or is_symbol(value)

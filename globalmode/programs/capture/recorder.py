"""Watching one ordinary call, and handing its torch functions to a `Builder`.

The call runs as it would unwatched, with the same commands, so a rank may record while others do not. When
the recorder meets something that cannot be replayed, it steps aside and the call goes on.
"""

import gc
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import guards
from globalmode.arguments import operands
from globalmode.comm import tracing
from globalmode.comm.source_lines import caller, is_machinery
from globalmode.dispatch import stages
from globalmode.engine import op_log
from globalmode.engine.locality import Made
from globalmode.function_traits import BACKWARD, TRAITS, Traits, traits_of, words
from globalmode.mode import auto
from globalmode.programs import budget
from globalmode.programs import graph as nodes
from globalmode.programs.capture.builder import Builder
from globalmode.programs.capture.ops import OpWatcher, Seen
from globalmode.programs.capture.symbols import concrete
from globalmode.programs.capture.tracer import Reads, Tracer
from globalmode.programs.graph import Refused, Settings, Work
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of

# Questions about a tensor whose answers follow from a program's guards. The second kind change with sizes.
_FIXED = words(
    """dtype device layout ndim dim ndimension requires_grad itemsize element_size is_cpu is_cuda is_meta
    is_mps is_xpu is_sparse is_nested is_quantized is_mkldnn is_floating_point is_complex is_signed
    result_type get_device __hash__"""
)
_OF_SIZES = words("shape size numel nelement __len__ stride is_contiguous")
_VIEW_PROPERTIES = words("T mT H mH real imag data")
# A global tensor has these as methods of its own, which no mode sees.
_OWN_METHODS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "to_global")


@contextmanager
def without_collection() -> Iterator[None]:
    """A finalizer would be taken for a part of the call, and a graph's many objects set off collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recorder(torch.overrides.TorchFunctionMode):
    """Without a `builder` it only adds to `reads`. It gives up once it has cost `seconds`."""

    def __init__(self, reads: Reads, builder: Builder | None, seconds: float) -> None:
        super().__init__()
        self.builder = builder
        self.refusal: str | None = None
        self._is_dynamic = builder is not None and builder.graph.is_dynamic
        self._deadline = time.perf_counter() + seconds
        self._tracer, self._watcher = Tracer(reads, self.refuse), OpWatcher(self.refuse)
        self._modes, self._patches = ExitStack(), ExitStack()

    @property
    def seconds_in_ops(self) -> float:
        """What the call would have taken unwatched."""
        return self._watcher.seconds

    @property
    def codes(self) -> list[CodeType]:
        """Of the functions that this call ran."""
        return self._tracer.codes

    def took_address_of(self, objects: Iterable[Any]) -> bool:
        """Whether the user's code has asked for the `id` of one of these."""
        asked = {address for address, file in self._tracer.addresses if not is_machinery(file)}
        return not asked.isdisjoint(map(id, objects))

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        settings = Settings.now()
        with ExitStack() as stack:
            stack.enter_context(self._patches)
            self._patches.enter_context(self._tracer.seeing_names())
            self._patches.enter_context(self._own_methods())
            stack.enter_context(self._modes)
            self._modes.callback(_torch.remove_mode, self.__enter__())  # type: ignore[no-untyped-call]
            if self.builder is not None:
                self._events = stack.enter_context(tracing.trace())
                self._modes.enter_context(self._watcher)
            result = self._tracer.call(function, args, kwargs)
        if Settings.now() != settings:
            self.refusal = self.refusal or "it leaves the grad mode or autocast changed"
        return result

    def release(self) -> None:
        """The tracer and the recorder refer to each other, and must not keep weights until a collection."""
        self.builder = None

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self._tracer.stop()
            self._patches.close()
            self.refusal = reason if reason == budget.OUT_OF_TIME else f"{reason} at {caller()}"
            sys.setprofile(self._step_aside)

    def _step_aside(self, frame: FrameType, event: str, arg: Any) -> None:
        """Leave at the next call of a module or a compiled function, where torch is not busy with a mode."""
        is_on_stack = self in _torch.function_modes() and (
            self.builder is None or _torch.count_dispatch_modes()
        )
        if event == "call" and is_on_stack and guards.is_between_ops(frame):
            sys.setprofile(None)
            self._modes.close()

    def _is_listening(self) -> bool:
        return self.refusal is None and self in _torch.function_modes()

    @contextmanager
    def _own_methods(self) -> Iterator[None]:
        def routed(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
            def call(tensor: GlobalTensor, /, *args: Any, **kwargs: Any) -> Any:
                if not self._is_listening():
                    return own(tensor, *args, **kwargs)
                return torch.overrides.handle_torch_function(nodes.method, (), tensor, name, *args, **kwargs)

            return call

        def shape(tensor: GlobalTensor) -> Any:
            return (self._is_listening() and self._build(Builder.sizes, tensor)) or spec_of(tensor).shape

        stand_ins: dict[str, Any] = {name: routed(name, vars(GlobalTensor)[name]) for name in _OWN_METHODS}
        if self._is_dynamic:
            stand_ins["shape"] = property(shape)
            stand_ins["size"] = lambda tensor, dim=None: shape(tensor) if dim is None else shape(tensor)[dim]
        with ExitStack() as stack:
            for name, value in stand_ins.items():
                stack.callback(setattr, GlobalTensor, name, vars(GlobalTensor)[name])
                setattr(GlobalTensor, name, value)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tracer.pause()
        kwargs, start = kwargs or {}, time.perf_counter()
        self._watcher.seen = Seen()
        try:
            if start - self.seconds_in_ops > self._deadline:
                self.refuse(budget.OUT_OF_TIME)
            if self.builder is not None and self.refusal is None:
                return self._handle(self.builder, func, TRAITS.get(func) or traits_of(func), args, kwargs)
            result = self._call(func, args, kwargs)
            self._watcher.seconds += 0 if self.builder else time.perf_counter() - start
            return result
        except Exception as error:
            self.refuse(f"an op raises {type(error).__name__}")
            raise
        finally:
            self._watcher.seen = None
            self._tracer.resume()

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*concrete(args), **concrete(kwargs)) if self._is_dynamic else func(*args, **kwargs)

    def _build(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            with _torch.no_torch_function():
                return step(self.builder, *args) if self.refusal is None else None
        except Refused as refused:
            return self.refuse(str(refused))

    def _handle(self, builder: Builder, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func.__self__, "__name__", "") if traits.name == "__get__" else traits.name
        if name in _OF_SIZES and self._is_dynamic:
            return self._symbolic_answer(name, func, args, kwargs)
        if name in _FIXED or name in _OF_SIZES or func is guards.set_grad_enabled or func is torch.device:
            return self._call(func, args, kwargs)
        if name in _VIEW_PROPERTIES and traits.name in (name, "__get__") and len(args) == 1:
            return self._record(nodes.attribute, replace(traits, bare_name=name), (args[0], name), {})
        reads_lengths = traits.reads_memory and not all(map(_is_float, operands(args[1:], kwargs)))
        if traits.is_question or reads_lengths or func in BACKWARD or kwargs.get("requires_grad"):
            self.refuse(f"it uses {name}")
            return self._call(func, args, kwargs)
        if func in auto.COUNTED:
            args, kwargs = self._sent(partial(auto.send_inputs, builder.block, func), args, kwargs)
            with _torch.no_torch_function():
                found = auto.split_batch(builder.block, func, *self._concrete(args, kwargs))
            for whole, samples, result in found:
                self._build(Builder.add_split, whole, samples, result)
            if found:
                args, kwargs = stages.with_copies(args, kwargs, [(whole, new) for whole, _, new in found])
        args, kwargs = self._sent(partial(stages.meet, traits), args, kwargs)
        return self._record(func, traits, tuple(args), kwargs)

    def _concrete(self, args: Any, kwargs: dict[str, Any]) -> Any:
        return concrete((args, kwargs)) if self._is_dynamic else (args, kwargs)

    def _sent(self, send: Callable[..., stages.Copies], args: Any, kwargs: dict[str, Any]) -> Any:
        """Operands go to other ranks in nodes of their own, so that a replay need not choose where."""
        with _torch.no_torch_function():
            copies = send(*self._concrete(args, kwargs))
        for source, copy in copies:
            self._build(Builder.add_copy, source, copy)
        return stages.with_copies(args, kwargs, copies) if copies else (args, kwargs)

    def _record(self, func: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._build(Builder.check, operands(args, kwargs))
        seen = self._watcher.seen = Seen()
        events = self._events
        events.flops = events.split_flops = 0
        with op_log.recording() as log:
            result = self._call(func, args, kwargs)
        self._watcher.seen = Seen()
        work = Work(events.flops, events.split_flops > 0) if events.flops else None
        self._build(Builder.add_call, Made(func, traits, args, kwargs, (), log), result, seen, work)
        return result

    def _symbolic_answer(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("stride", "is_contiguous"):
            self.refuse(f"it asks for {name}()")
        if (sizes := self._build(Builder.sizes, args[0])) is None:
            return self._call(func, args, kwargs)
        if name in ("numel", "nelement"):
            return math.prod(sizes)
        dim = 0 if name == "__len__" else next(iter((*args[1:], *kwargs.values())), None)
        return sizes if dim is None else sizes[dim]


def _is_float(tensor: Tensor) -> bool:
    with _torch.no_torch_function():
        return tensor.is_floating_point()

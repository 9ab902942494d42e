"""Turning the torch functions of one ordinary call into a graph.

The call runs as it would unwatched, with the same commands, so a rank may record while others do not. When
the recorder meets something that it cannot replay, it steps aside and the call goes on.
"""

import gc
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import guards
from globalmode.arguments import operands, substituted
from globalmode.comm import tracing, world
from globalmode.comm.source_lines import caller, is_machinery
from globalmode.engine import op_log
from globalmode.function_traits import BACKWARD, TRAITS, Traits, traits_of
from globalmode.mode import auto, moves, sources
from globalmode.mode.block import Block
from globalmode.programs import budget
from globalmode.programs import graph as nodes
from globalmode.programs.capture import locality, purity
from globalmode.programs.capture.ops import OpWatcher, Seen
from globalmode.programs.capture.symbols import Algebra, is_symbol
from globalmode.programs.capture.tracer import Reads, Tracer, qualified
from globalmode.programs.graph import Graph, Node, Ref, Refused, Settings, Value, Work
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_foreign, memory_id, spec_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import can_be_global

# A program's key fixes the answers to these. Those of the second kind change with a tensor's sizes.
_FIXED = frozenset(
    ["dtype", "device", "layout", "ndim", "dim", "ndimension", "requires_grad", "itemsize", "element_size", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_nested", "is_quantized", "is_mkldnn", "is_floating_point", "is_complex", "is_signed", "result_type", "get_device", "__hash__"]
)
_OF_SIZES = frozenset(["shape", "size", "numel", "nelement", "__len__", "stride", "is_contiguous"])
_PROPERTIES = frozenset(["T", "mT", "H", "mH", "real", "imag", "data"])
_READS = frozenset(["item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"])
# A global tensor has these as methods of its own, which no mode sees.
_OWN_METHODS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "to_global")


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, block: Block, reads: Reads, seconds: float, is_dynamic: bool = False) -> None:
        super().__init__()
        self.block = block
        self.graph = Graph(Settings.now(), is_dynamic)
        self.algebra = Algebra(self.graph)
        self.state: list[Tensor] = []  # those of `graph.state`
        self.transcript: list[Any] = []  # each call with its numbers, to compare a rehearsal with
        self.refusal: str | None = None
        self._deadline = time.perf_counter() + seconds
        self._tracer, self._watcher = Tracer(reads, self.refuse), OpWatcher(self.refuse)
        self._indices: dict[int, tuple[ref[Tensor], int]] = {}
        self._is_attached = False
        self._only_traces = not reads.codes  # Nothing is guarded yet, so a graph would be of no use.

    @property
    def seconds_in_ops(self) -> float:
        """What the call would have taken unwatched, at least."""
        return self._watcher.seconds

    def add_inputs(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        with _torch.no_torch_function():
            self.graph.inputs = [self._add(tensor) for tensor in tensors]
        self.graph.inputs += [number.ref.index for number in numbers if is_symbol(number)]

    def set_outputs(self, leaves: Sequence[Any]) -> None:
        with _torch.no_torch_function():
            self.graph.outputs = [self._lifted(leaf).index for leaf in leaves]

    def took_address_of(self, objects: Iterable[Any]) -> bool:
        """Whether the user's code has asked for the `id` of one of these."""
        asked = {address for address, file in self._tracer.addresses if not is_machinery(file)}
        return not asked.isdisjoint(map(id, objects))

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        was_collecting = gc.isenabled()
        gc.disable()  # A finalizer would be taken for a part of the call.
        try:
            with self._tracer.running(), self._own_methods():
                self.__enter__()  # type: ignore[no-untyped-call]
                if not self._only_traces:
                    self._watcher.__enter__()  # type: ignore[no-untyped-call]
                self._is_attached = True
                return self._tracer.call(function, args, kwargs)
        finally:
            self._detach()
            if was_collecting:
                gc.enable()
            if Settings.now() != self.graph.settings:
                self.refusal = self.refusal or "it leaves the grad mode or autocast changed"

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self._tracer.stop()
            self.refusal = f"{reason} at {caller()}"
            sys.setprofile(self._detach_when_idle)

    def _detach_when_idle(self, *event: Any) -> None:
        """torch takes a mode off its stack while it handles a call, and puts it back afterwards."""
        if self in _torch.function_modes() and (self._only_traces or _torch.count_dispatch_modes()):
            sys.setprofile(None)
            self._detach()

    def _detach(self) -> None:
        if self._is_attached:
            self._is_attached = False
            _torch.remove_mode(self)
            if not self._only_traces:
                self._watcher.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    @contextmanager
    def _own_methods(self) -> Iterator[None]:
        def routed(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
            def call(tensor: GlobalTensor, /, *args: Any, **kwargs: Any) -> Any:
                if self.refusal is not None or self not in _torch.function_modes():
                    return own(tensor, *args, **kwargs)
                return torch.overrides.handle_torch_function(nodes.method, (), tensor, name, *args, **kwargs)

            return call

        def shape(tensor: GlobalTensor) -> Any:
            is_heard = self.refusal is None and self in _torch.function_modes()
            return self._sizes(tensor) if is_heard else spec_of(tensor).shape

        stand_ins: dict[str, Any] = {name: routed(name, vars(GlobalTensor)[name]) for name in _OWN_METHODS}
        if self.graph.is_dynamic:
            stand_ins["shape"] = property(shape)
            stand_ins["size"] = lambda tensor, dim=None: shape(tensor) if dim is None else shape(tensor)[dim]
        originals = {name: vars(GlobalTensor)[name] for name in stand_ins}
        for name, value in stand_ins.items():
            setattr(GlobalTensor, name, value)
        try:
            yield
        finally:
            for name, value in originals.items():
                setattr(GlobalTensor, name, value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tracer.pause()
        kwargs = kwargs or {}
        self._watcher.seen = Seen()
        try:
            if self.refusal is None and time.perf_counter() - self.seconds_in_ops > self._deadline:
                self.refuse(budget.OUT_OF_TIME)
            if self.refusal is not None:
                return func(*_concrete(args), **_concrete(kwargs))
            if self._only_traces:
                start = time.perf_counter()
                result = func(*args, **kwargs)
                self._watcher.seconds += time.perf_counter() - start
                return result
            return self._handle(func, TRAITS.get(func) or traits_of(func), args, kwargs)
        except Exception as error:
            self.refuse(f"an op raises {type(error).__name__}")
            raise
        finally:
            self._watcher.seen = None
            self._tracer.resume()

    def _handle(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func.__self__, "__name__", "") if traits.name == "__get__" else traits.name
        if name in _FIXED or func is guards.set_grad_enabled or func is torch.device:
            return func(*_concrete(args), **kwargs)
        if name in _OF_SIZES:
            return self._answer(name, func, args, kwargs)
        if name in _PROPERTIES:
            return self._record(getattr, replace(traits, bare_name=name), (args[0], name), {})
        if traits.is_question or traits.reads_memory or func in BACKWARD or kwargs.get("requires_grad"):
            self.refuse(f"it uses {name}")
            return func(*_concrete(args), **_concrete(kwargs))
        with _torch.no_torch_function():
            found = auto.split_batch(self.block, func, *self._concrete(args, kwargs))
            for whole, samples, result in found:
                self._attempt(self._add_split, whole, samples, result)
            if found:
                split = {id(whole): result for whole, _, result in found}
                given, kwargs = substituted(
                    args, kwargs, [split.get(id(t), t) for t in operands(args, kwargs)]
                )
                args = tuple(given)
        return self._record(func, traits, args, kwargs)

    def _concrete(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return (_concrete(args), _concrete(kwargs)) if self.graph.is_dynamic else (args, kwargs)

    def _attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args) if self.refusal is None else None
        except Refused as refused:
            return self.refuse(str(refused))

    def _record(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        with _torch.no_torch_function():
            self._attempt(self._check, operands(args, kwargs))
        seen = self._watcher.seen = Seen()
        with op_log.recording() as log, tracing.trace() as events:
            given, named = self._concrete(args, kwargs)
            result = func(*given, **named)
        self._watcher.seen = Seen()
        with _torch.no_torch_function():
            self._attempt(
                self._add_call, locality.Call(func, traits, args, kwargs, (), log), result, seen, events
            )
        return result

    # Building the graph

    def _add_split(self, whole: Tensor, samples: int, result: GlobalTensor) -> None:
        source = self._index(whole)
        index = self._add(result, base=source)
        self.graph.nodes.append(Node(nodes.split, (Ref(source), samples), {}, [index], Settings.now()))

    def _add_slice(self, source: int, sharding: Sharding) -> Ref:
        self.graph.values.append(replace(self.graph.tensor(source), sharding=sharding, base=source))
        index = len(self.graph.values) - 1
        self.graph.nodes.append(Node(nodes.split, (Ref(source), None), {}, [index], Settings.now()))
        return Ref(index)

    def _add_call(self, call: locality.Call, result: Any, seen: Seen, events: tracing.Trace) -> None:
        name = call.args[1] if call.func is nodes.method else call.traits.name
        tensors, results = operands(call.args, call.kwargs), operands([result])
        memories = set(map(memory_id, filter(can_be_global, seen.written)))
        written = [tensor for tensor in tensors if memory_id(tensor) in memories] if memories else []
        self._check(written)
        if name not in _READS and any(leaf is not None for leaf in _others(result)):
            if tensors or seen.ops:
                raise Refused(f"it calls {name}")
            return
        if any(result is tensor for tensor in tensors):
            is_kept = name == "contiguous" and self.graph.is_dynamic and not isinstance(result, GlobalTensor)
            if not written and not is_kept:
                return
            results = results if is_kept else []
        if name != "contiguous":
            self.transcript.append((name, [t.shape for t in results], _numbers((call.args, call.kwargs))))
        call = self._simplified(call._replace(results=results or written[:1]))
        has_data_shape = seen.has_data_shape and name not in _READS
        local = None if has_data_shape or name == "to_global" else self._on_pieces(call, seen)
        func, args, kwargs, slices = local or locality.Local(call.func, call.args, call.kwargs, {})
        refs = [
            self._add_slice(self._index(t), slices[i]) if i in slices else Ref(self._index(t))
            for i, t in enumerate(operands(args, kwargs))
        ]
        stream = iter(refs)
        node = Node(
            func,
            self._lifted(args, stream),
            self._lifted(kwargs, stream),
            settings=Settings.now(),
            is_local=local is not None,
            returns="one" if isinstance(result, Tensor) else "nested" if _others(result) else "several",
            writes=[self._index(tensor) for tensor in written],
            draws=seen.draws,
            checks_values=seen.checks_values,
            has_data_shape=has_data_shape,
            read=repr(result) if name in _READS else nodes.UNREAD,
            work=Work(events.flops, events.split_flops > 0) if events.flops and local else None,
            source=caller(),
        )
        for tensor in written:
            self.graph.tensor(self.graph.root(self._index(tensor))).requires_grad |= tensor.requires_grad
            self.graph.tensor(self._index(tensor)).requires_grad |= tensor.requires_grad
        bases = {memory_id(tensor): self._index(tensor) for tensor in reversed(tensors)}
        node.results = [self._add(tensor, bases.get(_memory(tensor))) for tensor in results]
        self.graph.nodes.append(node)
        if self.graph.is_dynamic and call.traits.bare_name == "squeeze":
            self.algebra.record(getattr, (Ref(node.results[0]), "ndim"), results[0].ndim, is_read=True)

    def _simplified(self, call: locality.Call) -> locality.Call:
        """The same call with this rank's device, and without an operand that only lends its dtype."""
        func, traits, args, kwargs = call[:4]
        if self.block.is_enabled and func is Tensor.to:
            _, rest, kwargs = moves.with_own_device(args[1:], kwargs)
            args = (args[0], *rest)
        elif self.block.is_enabled and func in sources.LOCAL and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": moves.own_device(kwargs["device"])}
        if traits.name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
            if (
                args[0].device == args[1].device
                and isinstance(args[0], GlobalTensor) >= self.block.is_explicit
            ):
                func, traits, args = Tensor.to, traits_of(Tensor.to), (args[0], args[1].dtype)
        return call._replace(func=func, traits=traits, args=args, kwargs=kwargs)

    def _on_pieces(self, call: locality.Call, seen: Seen) -> locality.Local | None:
        """A replay makes local calls outside the block, so those that the block changes are not local."""
        func, tensors = call.func, operands(call.args, call.kwargs)
        if func in sources.UNINITIALISED or func in (Tensor.new, Tensor.cuda):
            return None
        if not tensors and call.kwargs.get("device") is None and not all(t.is_cpu for t in call.results):
            return None
        if any(isinstance(tensor, GlobalTensor) for tensor in tensors) and (seen.draws or not call.results):
            return None
        return locality.on_pieces(call, self.graph.is_dynamic)

    def _add(self, tensor: Tensor, base: int | None = None) -> int:
        self.graph.values.append(_value_of(tensor, base))
        self._indices[id(tensor)] = ref(tensor), len(self.graph.values) - 1
        return len(self.graph.values) - 1

    def _index(self, tensor: Tensor) -> int:
        """A tensor that is neither an input nor a result has to be found among the guarded state later."""
        known, index = self._indices.get(id(tensor), (None, -1))
        if known is None or known() is not tensor:
            self.graph.state.append(index := self._add(tensor))
            self.state.append(tensor)
        return index

    def _check(self, tensors: Iterable[Tensor]) -> None:
        """Refuse if one of them is no longer what the graph says, as after `unsqueeze_`."""
        for tensor in tensors:
            value = self.graph.tensor(self._index(tensor))
            sharding = spec_of(tensor).sharding if isinstance(tensor, GlobalTensor) else None
            if (tensor.shape, tensor.stride(), sharding) != (value.shape, value.stride, value.sharding):
                raise Refused("it changes a tensor's shape or layout in place")

    def _lifted(self, value: Any, refs: Iterator[Ref] | None = None) -> Any:
        """An argument as a graph holds it."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return Ref(self._index(value)) if refs is None else next(refs)
        if is_symbol(value):
            return value.ref
        if issubclass(kind, tuple) or kind is list:
            return (list if kind is list else tuple)(self._lifted(item, refs) for item in value)
        if kind is dict:
            return {name: self._lifted(item, refs) for name, item in value.items()}
        if kind is slice:
            return slice(*map(self._lifted, (value.start, value.stop, value.step)))
        if kind is torch.device:
            if value.index is not None and value != world.local_device(value.type):
                raise Refused(f"it uses {value}, which is not this rank's device")
            return torch.device(value.type)
        if kind in purity.ATOMS or any(value is known for known in (bool, int, float)) or _is_layout(value):
            return value
        raise Refused(f"it passes a {qualified(kind)} to torch")

    # Sizes

    def _answer(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.graph.is_dynamic:
            return func(*args, **kwargs)
        sizes = self._sizes(args[0])
        if name in ("shape", "size", "__len__"):
            dim = 0 if name == "__len__" else next(iter((*args[1:], *kwargs.values())), None)
            return sizes if dim is None else sizes[dim]
        if name in ("numel", "nelement"):
            return math.prod(sizes)
        self.refuse(f"it asks for {name}()")
        return func(*_concrete(args), **kwargs)

    def _sizes(self, tensor: Tensor) -> torch.Size:
        with _torch.no_torch_function():
            shape = spec_of(tensor).shape if isinstance(tensor, GlobalTensor) else tensor.shape
            index = self._attempt(self._index, tensor)
        if index is None or index in self.graph.state:
            return shape
        return torch.Size([self.algebra.record(nodes.size, (Ref(index), d), n) for d, n in enumerate(shape)])


def _value_of(tensor: Tensor, base: int | None) -> Value:
    if not can_be_global(tensor) or is_foreign(tensor) or tensor.is_conj() or tensor.is_neg():
        raise Refused("it uses a tensor that is sparse, lazily conjugated or of another library's class")
    spec = spec_of(tensor) if isinstance(tensor, GlobalTensor) else None
    return Value(
        spec and spec.sharding,
        tensor.dtype,
        tensor.device.type,
        tuple((spec or tensor).shape),
        tensor.stride(),
        spec is not None and spec.lopsided,
        locality.has_piece(tensor),
        tensor.requires_grad,
        base,
    )


def _memory(tensor: Tensor) -> int | None:
    return memory_id(tensor) if can_be_global(tensor) else None


def _is_layout(value: Any) -> bool:
    return type(value).__module__ in ("globalmode.sbp", "globalmode.layouts.placement")


def _others(result: Any) -> list[Any]:
    """What a result holds beside tensors."""
    if isinstance(result, list | tuple):
        return [
            leaf
            for item in result
            for leaf in ([None] if isinstance(item, list | tuple) else []) + _others(item)
        ]
    return [] if isinstance(result, Tensor) else [result]


def _concrete(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind(map(_concrete, value))
    if kind is dict:
        return {name: _concrete(item) for name, item in value.items()}
    if kind is slice:
        return slice(*map(_concrete, (value.start, value.stop, value.step)))
    return value.value if is_symbol(value) else value


def _numbers(value: Any) -> list[Any]:
    kind = type(value)
    if kind is tuple or kind is list or kind is torch.Size or kind is dict or kind is slice:
        items = (
            value.values()
            if kind is dict
            else (value.start, value.stop, value.step)
            if kind is slice
            else value
        )
        return [number for item in items for number in _numbers(item)]
    return [repr(_concrete(value))] if value.__class__ in (int, float, bool, str) else []

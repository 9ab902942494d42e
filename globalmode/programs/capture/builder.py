"""Adding to a graph the calls that the engine has just made. Use it with torch functions off."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import operands
from globalmode.comm import world
from globalmode.comm.source_lines import caller
from globalmode.engine import locality, value_checks
from globalmode.engine.locality import Local, Made
from globalmode.function_traits import traits_of, words
from globalmode.layouts import Placement
from globalmode.mode import moves, sources
from globalmode.mode.block import Block
from globalmode.programs import graph as nodes
from globalmode.programs.capture import purity
from globalmode.programs.capture.ops import Seen
from globalmode.programs.capture.symbols import Algebra, concrete, is_symbol
from globalmode.programs.capture.tracer import qualified
from globalmode.programs.graph import Graph, Node, Ref, Refused, Settings, Value, Work
from globalmode.sbp import Sbp
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_foreign, is_stored, memory_id, spec_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import can_be_global

_READS = words("item tolist __bool__ __int__ __float__ __index__ equal allclose is_nonzero")
_AUTOCAST = words(
    """linear matmul rmatmul mm bmm addmm baddbmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d"""
)


class Builder:
    def __init__(self, block: Block, is_dynamic: bool) -> None:
        self.block = block
        self.graph = Graph(Settings.now(), is_dynamic)
        self.algebra = Algebra(self.graph)
        self.state: list[Tensor] = []  # those of `graph.state`
        self.transcript: list[Any] = []  # each call with its shapes and numbers, to compare a rehearsal with
        self._indices: dict[int, tuple[ref[Tensor], int]] = {}
        self._copies: set[int] = set()  # those of `add_copy` that are known to be up to date

    def set_inputs(self, tensors: Iterable[Tensor], numbers: Iterable[Any]) -> None:
        self.graph.inputs = list(map(self._add, tensors)) + [n.ref.index for n in numbers if is_symbol(n)]

    def set_outputs(self, leaves: Iterable[Any]) -> None:
        self.check(leaf for leaf in leaves if isinstance(leaf, Tensor))
        self.graph.outputs = [self._lifted(leaf).index for leaf in leaves]

    def check(self, tensors: Iterable[Tensor]) -> None:
        """Refuse if one of them is no longer what the graph says, as after `unsqueeze_`."""
        for tensor in tensors:
            value = self.graph.tensor(self._index(tensor))
            sharding = spec_of(tensor).sharding if isinstance(tensor, GlobalTensor) else None
            if (tensor.shape, tensor.stride(), sharding) != (value.shape, value.stride, value.sharding):
                raise Refused("it changes a tensor's shape or layout in place")

    def sizes(self, tensor: Tensor) -> torch.Size:
        """The tensor's shape in symbols. Those of weights are guarded, and stay ints."""
        shape = spec_of(tensor).shape if isinstance(tensor, GlobalTensor) else tensor.shape
        if (index := self._index(tensor)) in self.graph.state:
            return shape
        return torch.Size([self.algebra.record(nodes.size, (Ref(index), d), n) for d, n in enumerate(shape)])

    def add_split(self, whole: Tensor, samples: int | None, result: GlobalTensor) -> None:
        if isinstance(whole, GlobalTensor) and not whole.global_layout.is_broadcast:  # Cutting it anew sends.
            return self.add_copy(whole, result)
        source = self._index(whole)
        index = self._add(result, base=source)
        self.graph.nodes.append(Node(nodes.split, (Ref(source), samples), {}, [index], Settings.now()))

    def add_copy(self, source: Tensor, copy: GlobalTensor) -> None:
        """`copy` has the source's value on other ranks. One sending serves until the next write."""
        known, index = self._indices.get(id(copy), (None, -1))
        if known is None or known() is not copy or index not in self._copies:
            self.check([source])
            args = Ref(self._index(source)), None
            self._copies.add(index := self._add(copy))
            self.graph.nodes.append(
                Node(nodes.split, args, {}, [index], Settings.now(), False, source=caller())
            )

    def add_call(self, call: Made, result: Any, seen: Seen, work: Work | None) -> None:
        name = call.args[1] if call.func is nodes.method else call.traits.name
        tensors, results = operands(call.args, call.kwargs), operands([result])
        memories = set(map(_memory, seen.written))
        written = [tensor for tensor in tensors if _memory(tensor) in memories] if memories else []
        self.check(written)
        if written:
            self._copies.clear()
        others = _beside_tensors(result)
        if name not in _READS and any(other is not None for other in others):
            if tensors or seen.draws or _torch.is_op_or_packet(call.func):
                raise Refused(f"it calls {name}")
            return
        if any(result is tensor for tensor in tensors):
            # At other sizes a plain tensor may need the copy that `contiguous` has not made this time.
            if name != "contiguous" or not self.graph.is_dynamic or isinstance(result, GlobalTensor):
                results = []
            if not results and not written:
                return
        if name != "contiguous":
            self.transcript.append((name, [t.shape for t in results], _numbers((call.args, call.kwargs))))

        call = self._simplified(call._replace(results=results or written[:1]))
        has_data_shape = (seen.has_data_shape and name not in _READS) or _is_unknown(call, seen)
        local = None if has_data_shape or name == "to_global" else self._on_pieces(call, seen)
        func, args, kwargs, slices = local or Local(call.func, call.args, call.kwargs, {})
        refs = iter([self._operand(t, slices.get(i)) for i, t in enumerate(operands(args, kwargs))])
        node = Node(
            func,
            self._lifted(args, refs),
            self._lifted(kwargs, refs),
            settings=Settings.now(),
            is_local=local is not None,
            returns="one" if isinstance(result, Tensor) else "nested" if others else "several",
            writes=list(map(self._index, written)),
            draws=seen.draws,
            checks_values=seen.checks_values,
            has_data_shape=has_data_shape,
            read=repr(result) if name in _READS else nodes.UNREAD,
            work=work if local else None,
            gathers=self._gathers(call) if local else (),
            source=caller(),
        )
        for tensor, index in zip(written, node.writes):
            for value in self.graph.tensor(index), self.graph.tensor(self.graph.root(index)):
                value.requires_grad |= tensor.requires_grad
        bases = {_memory(tensor): self._index(tensor) for tensor in reversed(tensors)}
        node.results = [self._add(tensor, bases.get(_memory(tensor))) for tensor in results]
        self.graph.nodes.append(node)
        if self.graph.is_dynamic and call.traits.bare_name == "squeeze" and results:
            self.algebra.record(
                nodes.attribute, (Ref(node.results[0]), "ndim"), results[0].ndim, is_read=True
            )

    def _simplified(self, call: Made) -> Made:
        """The same call with this rank's device, and without an operand that only lends its dtype."""
        func, traits, args, kwargs = call[:4]
        if self.block.is_enabled and func is Tensor.to:
            _, rest, kwargs = moves.with_own_device(args[1:], kwargs)
            args = (args[0], *rest)
        elif self.block.is_enabled and func in sources.LOCAL and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": moves.own_device(kwargs["device"])}
        if traits.name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
            may_spread = self.block.is_explicit and not isinstance(args[0], GlobalTensor)
            if args[0].device == args[1].device and not may_spread:
                func, traits, args = Tensor.to, traits_of(Tensor.to), (args[0], args[1].dtype)
        return call._replace(func=func, traits=traits, args=args, kwargs=kwargs)

    def _on_pieces(self, call: Made, seen: Seen) -> Local | None:
        """A replay makes local calls outside the block, so those that the block changes are not local."""
        tensors = operands(call.args, call.kwargs)
        if call.func in sources.UNINITIALISED or call.func in (Tensor.new, Tensor.cuda):
            return None
        if self.block.within_samples is not False and call.func is F.scaled_dot_product_attention:
            spread = [t for t in (*tensors, *call.results) if isinstance(t, GlobalTensor)]
            if any(set(tensor.global_layout.cuts) - {0} for tensor in spread):
                return None
        if seen.custom and any(tensor.requires_grad for tensor in call.results):
            return None  # Its backward is Python, which would take pieces for whole tensors.
        if not tensors and call.kwargs.get("device") is None and not all(t.is_cpu for t in call.results):
            return None
        if any(isinstance(tensor, GlobalTensor) for tensor in tensors) and (seen.draws or not call.results):
            return None
        on_pieces = locality.with_whole_weights if any(map(is_stored, tensors)) else locality.on_pieces
        return on_pieces(call, self.graph.is_dynamic)

    def _gathers(self, call: Made) -> tuple[tuple[int, torch.dtype], ...]:
        """Slices are cast as autocast would cast the whole, so that less travels and no cast is saved."""
        weights = list(filter(is_stored, operands(call.args, call.kwargs)))
        if not weights:
            return ()
        low = dict(_torch.autocast_dtypes()).get(weights[0].device.type)
        is_cast = call.traits.bare_name in _AUTOCAST and call.results[0].dtype is low
        return tuple({self._index(w): low if low and is_cast else w.dtype for w in weights}.items())

    def _operand(self, tensor: Tensor, sliced_as: Sharding | None) -> Ref:
        whole = Ref(self._index(tensor))
        if sliced_as is None:
            return whole
        index = len(self.graph.values)
        self.graph.values.append(replace(_value_of(tensor, whole.index), sharding=sliced_as))
        self.graph.nodes.append(Node(nodes.split, (whole, None), {}, [index], Settings.now()))
        return Ref(index)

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

    def _lifted(self, value: Any, refs: Iterator[Ref] | None = None) -> Any:
        """An argument as a graph holds it."""
        kind: Any = type(value)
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
        if (
            kind in purity.ATOMS
            or kind in (Sbp, Placement)
            or any(value is cls for cls in (bool, int, float))
        ):
            return value
        raise Refused(f"it passes a {qualified(kind)} to torch")


def _is_unknown(call: Made, seen: Seen) -> bool:
    """Another library's op need not say that its results' shapes depend on values, or that it draws."""
    if seen.custom.issubset(value_checks.KNOWN_NAMESPACES):
        return False
    return not (call.log and all(entry.decision and entry.decision.knows_results for entry in call.log))


def _value_of(tensor: Tensor, base: int | None) -> Value:
    spec = spec_of(tensor) if isinstance(tensor, GlobalTensor) else None
    if not (spec or can_be_global(tensor)) or is_foreign(tensor) or tensor.is_conj() or tensor.is_neg():
        raise Refused("it uses a tensor that is sparse, lazily conjugated or of another library's class")
    return Value(
        None if spec is None else spec.sharding,
        tensor.dtype,
        (spec or tensor).device.type,
        tuple((spec or tensor).shape),
        tensor.stride(),
        0 if spec is None else spec.lopsided,
        locality.has_piece(tensor),
        tensor.requires_grad,
        base,
    )


def _memory(tensor: Tensor) -> int:
    return memory_id(tensor) if isinstance(tensor, GlobalTensor) or can_be_global(tensor) else id(tensor)


def _beside_tensors(result: Any, is_inner: bool = False) -> list[Any]:
    """What else a result holds, with None for each inner tuple."""
    if isinstance(result, list | tuple):
        return [None] * is_inner + [other for item in result for other in _beside_tensors(item, True)]
    return [] if isinstance(result, Tensor) else [result]


def _numbers(value: Any) -> list[str]:
    kind = type(value)
    if kind is slice:
        return _numbers((value.start, value.stop, value.step))
    if kind in (tuple, list, torch.Size, dict):
        return [number for item in (value.values() if kind is dict else value) for number in _numbers(item)]
    return [repr(concrete(value))] if value.__class__ in (int, float, bool, str) else []

"""A captured graph: choosing, for each call, between compiled pieces and running it op by op."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from globalmode import _torch
from globalmode._torch import compiler
from globalmode.arguments import operands
from globalmode.compiling import markers
from globalmode.compiling.lowering import Unsupported, draws_in
from globalmode.compiling.runner import Piecewise, summary
from globalmode.dispatch import GlobalTensor
from globalmode.engine import commands
from globalmode.mode.block import DISABLED, Block, current_global_mode
from globalmode.tensor import strides
from globalmode.tensor.metadata import memory_id, view_of

# Higher-order ops that write to nothing.
_CONTROL_FLOW = """
    cond while_loop while_loop_stack_output scan associative_scan map_impl
    flex_attention flex_attention_backward
"""


def _on_wholes(op: Any, *args: Any, **kwargs: Any) -> Any:
    commands.report(fallback=op.__name__)
    with _torch.unseen():
        args, kwargs = _torch.tree_map(
            lambda value: commands.read(value).detach() if isinstance(value, GlobalTensor) else value,
            (args, kwargs),
        )
    with _torch.no_torch_function():
        return op(*args, **kwargs)


@dataclass
class _Variant:
    """The graph for one block, and one value of each size and number that the compiler left open."""

    run: Callable[..., Any] | None = None
    has_draws: bool = False
    written: set[int] = field(default_factory=set)  # positions among the tensor inputs
    viewed: set[int] = field(default_factory=set)  # those that an output is a view of
    hides_an_alias: bool = False

    def can_take(self, tensors: Sequence[Tensor]) -> bool:
        """It was traced with inputs that share no memory, and that are dense if they are global."""
        if any(isinstance(t, GlobalTensor) and view_of(t) for t in (tensors[i] for i in self.viewed)):
            return False
        if not self.written:
            return True
        memories = [memory_id(tensor) for tensor in tensors]
        return len(set(memories)) == len(memories) or all(
            memories.count(memories[i]) == 1 for i in self.written
        )


class Captured:
    """What the compiler calls in place of a graph in which tensors are, or become, global."""

    def __init__(self, graph: fx.GraphModule, backend: Callable[..., Any], is_in_block: bool) -> None:
        self.graph, self.backend, self.is_in_block = graph, backend, is_in_block
        self.is_op_by_op = compiler.backend_name(backend) == "eager"
        nodes = graph.graph.find_nodes(op="placeholder")
        values = [compiler.traced_value(node) for node in nodes]
        self.boxed_numbers = [i for i, node in enumerate(nodes) if compiler.is_boxed_number(node)]
        self.tensors = [
            i for i, v in enumerate(values) if isinstance(v, Tensor) and i not in self.boxed_numbers
        ]
        self.numbers = [i for i, value in enumerate(values) if not isinstance(value, Tensor)]
        self.resized = [
            i
            for i in self.tensors
            if not all(type(n) is int for n in (*values[i].shape, *values[i].stride()))
        ]
        self.variants: dict[tuple[Any, ...], _Variant] = {}
        self.has_warned = False
        compiler.serve_higher_order(GlobalTensor, _CONTROL_FLOW.split(), _on_wholes)

    def __call__(self, *args: Any) -> Any:
        if not self.is_op_by_op:
            with _torch.no_torch_function():
                tensors = [args[i] for i in self.tensors]
                variant = self._variant(args)
                if variant.run is not None and variant.can_take(tensors):
                    return variant.run(*tensors)
            if variant.run is not None:
                self._warn(
                    "it writes to, or returns a view of, an input that shares memory with another tensor"
                )
        return self.graph(*args)

    def _variant(self, args: Sequence[Any]) -> _Variant:
        block = current_global_mode() if self.is_in_block else DISABLED
        key = (
            block,
            *[args[i] for i in self.numbers],
            *[repr(args[i].item()) for i in self.boxed_numbers],
            *[(args[i].shape, args[i].stride()) for i in self.resized],
        )
        variant = self.variants.get(key)
        if variant is not None:
            return variant
        # A backend may draw numbers in a way of its own, so a graph with draws must stay compiled.
        limit = compiler.recompile_limit()
        if len(self.variants) >= limit and not any(known.has_draws for known in self.variants.values()):
            self._warn(
                f"it has been compiled for {limit} shapes already (torch._dynamo.config.recompile_limit)"
            )
            return _Variant()
        try:
            with _torch.untraced():
                variant = self._traced(args, block, marks_moves=True)
                if variant.hides_an_alias:
                    variant = self._traced(args, block, marks_moves=False)
        except Exception as error:
            self._warn(summary(error))
            variant = _Variant()
        return self.variants.setdefault(key, variant)

    def _traced(self, args: Sequence[Any], block: Block, marks_moves: bool) -> _Variant:
        if any(isinstance(t, GlobalTensor) for t in (*self.graph.parameters(), *self.graph.buffers())):
            raise Unsupported("it holds a global tensor at a static address")
        variant = _Variant()
        given = [_Number(value.item()) if i in self.boxed_numbers else value for i, value in enumerate(args)]

        def function(*tensors: Tensor) -> Any:
            inputs = list(given)
            for position, tensor in zip(self.tensors, tensors):
                inputs[position] = tensor
                if isinstance(args[position], torch.nn.Parameter):
                    compiler.pose_as_parameter(tensor)
            marking.moves.clear()
            result = self.graph(*inputs)
            outputs = operands(result)
            bases = {id(base) for output in outputs if (base := _torch.base(output)) is not None}
            variant.written |= {i for i, tensor in enumerate(tensors) if compiler.was_written(tensor)}
            variant.viewed |= {i for i, tensor in enumerate(tensors) if id(tensor) in bases}
            variant.hides_an_alias |= marking.hides_an_alias(tensors, outputs)
            return result

        def inspect(whole: fx.GraphModule) -> None:
            variant.has_draws |= bool(draws_in(whole.graph))
            _check(whole.graph)

        with markers.marking(block, marks_moves) as marking:
            variant.run = compiler.ahead_of_time(
                function,
                self.graph,
                lambda: [_fake(args[i]) for i in self.tensors],
                inspect,
                lambda graph, is_backward: Piecewise(graph, self.backend, block, is_backward),
            )
        return variant

    def _warn(self, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"torch.compile: a graph runs op by op, because {reason}.", stacklevel=2)


@dataclass
class _Number:
    """The compiler passes a float that has changed between calls as a tensor, and asks for its item."""

    value: Any

    def item(self) -> Any:
        return self.value


def _fake(tensor: Tensor) -> Tensor:
    """Under fake tensors, a plain tensor like the whole."""
    shape, stride = tensor.shape, tensor.stride()
    if isinstance(tensor, GlobalTensor):
        stride = strides.dense(shape, stride)
    if type(tensor) not in (Tensor, torch.nn.Parameter, GlobalTensor) or tensor.is_conj() or tensor.is_neg():
        raise Unsupported("an input is of another tensor subclass, or lazily conjugated or negated")
    fake = torch.empty_strided(shape, stride, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_leaf or 0 in stride:
        return fake.requires_grad_(tensor.requires_grad)
    with torch.enable_grad():  # unlike a leaf, the result of an op may be written to
        return fake.add_(torch.zeros((), dtype=fake.dtype, requires_grad=True))


def _check(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if compiler.is_higher_order(node.target):
            raise Unsupported(f"it calls {node.target.__name__}")
        if _torch.is_op(node.target) and "as_strided" in node.target.__name__:
            value = compiler.traced_value(node.args[0])
            if value.storage_offset() or not strides.is_dense(value.shape, value.stride()):
                raise Unsupported("it calls as_strided on a slice")

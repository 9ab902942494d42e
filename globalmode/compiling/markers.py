"""What a block does to a graph: ops that stand where it would make a tensor global.

To the compiler a marker is a copy. It never reaches a backend: `apply` takes its place.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from globalmode import _torch
from globalmode._torch import Op, compiler
from globalmode.arguments import operands, substituted
from globalmode.comm import world
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.mode import auto, batches, moves, sources
from globalmode.mode.block import Block
from globalmode.tensor.spec import can_be_global


@torch.library.custom_op("globalmode::source", mutates_args=())
def source(tensor: Tensor) -> Tensor:
    """The result of a source op, or of a move, under an explicit sbp."""
    return tensor.clone()


@torch.library.custom_op("globalmode::batch", mutates_args=())
def batch(tensor: Tensor, others: Sequence[Tensor], dim: int, samples: int) -> Tensor:
    """The operand of heavy work that carries the samples, under `sbp.auto`."""
    return tensor.clone()


source.register_fake(lambda tensor: torch.empty_like(tensor))
batch.register_fake(lambda tensor, *_: torch.empty_like(tensor))

OPS = {*_torch.overloads(source), *_torch.overloads(batch)}


class _Mark(torch.autograd.Function):
    """A marker with the derivatives of a copy. Without a `dim` it is a source, and otherwise a batch.

    As a bare op, it would fail under `torch.func.grad` and lose the tangents of forward mode.
    """

    @staticmethod
    def forward(tensor: Tensor, dim: int | None, samples: int, *others: Tensor) -> Any:
        return source(tensor) if dim is None else batch(tensor, others, dim, samples)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rest = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *grads, *[None] * ctx.rest

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, dim: int | None, samples: int, *others: Tensor) -> Any:
        if dim is not None and in_dims[0] is not None and in_dims[0] <= dim:
            dim += 1
        return _mark(tensor, dim, samples, *others), in_dims[0]


_mark: Callable[..., Tensor] = _Mark.apply


def apply(op: Op, block: Block, tensor: Tensor, *rest: Any) -> Tensor:
    """Carry out a marker."""
    assert block.placement is not None
    if op in _torch.overloads(source):
        if isinstance(tensor, GlobalTensor):
            return tensor
        can_sum = tensor.dtype != torch.bool
        return redistribute.resharded(
            tensor, block.sharding(tuple(tensor.shape), tensor.device.type, can_sum=can_sum)
        )
    others, dim, samples = rest
    spread = [t for t in (tensor, *others) if isinstance(t, GlobalTensor)]
    home = spread[-1].placement if spread else block.placement  # The last operand is the weight.
    is_placed = any(isinstance(other, GlobalTensor) for other in others)
    if block.moves and not is_placed and set(home.flat) != set(block.placement.flat):
        home = block.placement
    there = [t for t in spread if t.placement.same_ranks(home)]
    is_alone_there = len(home.flat) == 1 and any(t is tensor for t in there)
    if is_alone_there or not all(map(auto.is_whole, there)):
        return tensor
    return redistribute.borrowed(
        tensor, auto.between_samples(home, tensor.device.type, tuple(tensor.shape), dim, samples)
    )


@dataclass
class Marking:
    """One tracing of a graph.

    `x.to(device)` returns `x` itself if it is there already, but its marker is a copy. `moves` lists those
    cases, each as the tensor, its version and the copy, so that we can tell whether the difference shows.
    """

    block: Block
    marks_moves: bool
    moves: list[tuple[Tensor, int | None, Tensor]] = field(default_factory=list)

    def hides_an_alias(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
        """Whether a write, in the graph or after it, could show that a marked move made a copy."""
        visible, returned = {id(_root(t)) for t in (*inputs, *outputs)}, {id(_root(t)) for t in outputs}
        return any(
            _torch.version(given) != version
            or _torch.version(marked) != 0
            or (id(marked) in returned and id(_root(given)) in visible)
            for given, version, marked in self.moves
        )


class _Current(threading.local):
    marking: Marking | None = None


_current = _Current()


@contextmanager
def marking(block: Block, marks_moves: bool) -> Iterator[Marking]:
    """While this lasts, a graph that went through `insert` emits markers. Otherwise it runs as it did."""
    _current.marking = Marking(block, marks_moves)
    try:
        yield _current.marking
    finally:
        _current.marking = None


Handler = Callable[[Marking, Any, Any, dict[str, Any]], Any]


def _root(tensor: Tensor) -> Tensor:
    base = _torch.base(tensor)
    return tensor if base is None else base


def _made(marking: Marking, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = func(*args, **kwargs)
    if sources.must_stay(kwargs) or not can_be_global(result) or isinstance(result, torch.nn.Parameter):
        return result
    if not any(result is given for given in args):
        return _mark(result, None, 0)
    if not marking.marks_moves:
        return result
    marking.moves.append((result, _torch.version(result), _mark(result, None, 0)))
    return marking.moves[-1][-1]


def _heavy(marking: Marking, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = operands(args, kwargs)
    marked = {
        id(tensor): _mark(tensor, dim, samples, *(other.detach() for other in tensors if other is not tensor))
        for tensor, dim, samples in batches.find_batch(func, args, kwargs)
    }
    args, kwargs = substituted(args, kwargs, [marked.get(id(tensor), tensor) for tensor in tensors])
    return func(*args, **kwargs)


def _reshaped(marking: Marking, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return auto.HANDLERS[func](marking.block, func, args, kwargs)


def _handler(block: Block, func: Any, node: fx.Node) -> Handler | None:
    if block.splits and world.world_size() > 1 and func in auto.HANDLERS:
        return _heavy if func in auto.COUNTED else _reshaped
    if not block.is_explicit:
        return None
    is_move = func is Tensor.to and moves.with_own_device(node.args[1:], dict(node.kwargs))[0] is not None
    return _made if is_move or func is Tensor.cpu or func in sources.FACTORIES else None


def _function(node: fx.Node) -> Any:
    """The torch function that a node calls, as a block would see it."""
    if node.op == "call_method" and isinstance(compiler.traced_value(node.args[0]), Tensor):
        return getattr(Tensor, str(node.target), None)
    if node.op == "call_function":
        return Tensor.__matmul__ if node.target is operator.matmul else node.target
    return None


def insert(graph: fx.GraphModule, block: Block) -> bool:
    """Prepare the calls that the block acts on. If none of them can make a tensor global, return False."""
    modules = [module for module in graph.modules() if isinstance(module, fx.GraphModule)]
    calls = [(node, _function(node)) for module in modules for node in module.graph.nodes]
    found = [(node, func, handler) for node, func in calls if (handler := _handler(block, func, node))]
    if all(handler is _reshaped for _, _, handler in found):
        return False
    for node, func, handler in found:
        node.op, node.target = "call_function", _marked(func, handler)
    for module in modules:
        module.recompile()
    return True


@functools.cache
def _marked(func: Any, handler: Handler) -> Callable[..., Any]:
    def marked(*args: Any, **kwargs: Any) -> Any:
        if _current.marking is None:
            return func(*args, **kwargs)
        return handler(_current.marking, func, args, kwargs)

    marked.__name__ = marked.__qualname__ = f"marked_{func.__name__}"
    return marked

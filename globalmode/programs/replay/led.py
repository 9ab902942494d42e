"""Replaying a program under a leader, whose followers have no autograd graph of the script.

A program with gradients is one node in the leader's graph. Every rank keeps the graph of its own pieces on a
`Tape`, and the node's backward is one command, in which each rank runs backward through its tape. The tape's
leaves are stand-ins, so no hook of the user's runs inside that command.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from globalmode import _torch
from globalmode.comm import world
from globalmode.engine import commands
from globalmode.errors import GlobalModeError, Unsendable
from globalmode.mode import ambient
from globalmode.programs.graph import Refused
from globalmode.programs.replay.gradients import accumulator
from globalmode.programs.replay.pieces import Miss
from globalmode.programs.replay.runner import Replayer, Weights
from globalmode.tensor.global_tensor import GlobalTensor, versioned_with
from globalmode.tensor.sharding import Sharding


def check(replayer: Replayer) -> None:
    """One node of autograd cannot stand for a write to its inputs, nor tie its outputs to each other."""
    graph, plan = replayer.graph, replayer.plan
    if plan.placement is None:
        return
    given = {*graph.inputs, *graph.state}
    roots = [graph.root(index) for index in set(graph.outputs) - given if _has_gradient(replayer, index)]
    if any(_has_gradient(replayer, index) for index in plan.written & given):
        raise Refused("it writes to an input or a buffer that has a gradient")
    if len(set(roots) - given) < len(roots):
        raise Refused("it needs gradients, and returns a view of an input or of another result")


def _has_gradient(replayer: Replayer, index: int) -> bool:
    value = replayer.graph.values[index]
    return value is not None and value.requires_grad


def replay(replayer: Replayer, inputs: list[Any]) -> list[Any]:
    """On the leader: `commands.replay` of a program."""
    graph = replayer.graph
    if not graph.is_shared:
        return replayer(inputs)
    tape = None if replayer.plan.placement is None else Tape()
    try:
        outputs = commands.replay(forward, replayer, inputs, replayer.state, ambient.surroundings(), tape)
    except Unsendable:
        raise Miss from None
    if tape is None:
        return outputs
    given = [*inputs, *replayer.state]
    values = dict(zip(graph.outputs, outputs)) | dict(zip(graph.inputs + graph.state, given))
    made = _differentiable(replayer)
    values.update(zip(made, _attached(tape, [values[index] for index in made], filter(_needs_grad, given))))
    return [values[index] for index in graph.outputs]


def _differentiable(replayer: Replayer) -> list[int]:
    graph = replayer.graph
    made = set(graph.outputs).difference(graph.inputs, graph.state)
    return sorted(index for index in made if _has_gradient(replayer, index))


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def rows_of(replayer: Replayer, inputs: Sequence[Any]) -> dict[int, Sharding | None]:
    """By their ids, the plain inputs that the program only cuts, and how. A follower needs only its rows."""
    found: dict[int, Sharding | None] = {}
    for position, sharding in replayer.cut_inputs.items():
        shape, layout = inputs[position].shape, sharding.layout
        if all(shape[dim] == layout.shape[dim] for dim in layout.cuts):
            found[id(inputs[position])] = Sharding(replace(layout, shape=tuple(shape)))
    return found


class Tape:
    """One rank's graph of one replay. It holds no output, so backward frees what one process would."""

    def __init__(self) -> None:
        self.edges: list[GradientEdge | None] | None = None
        self.leaves: list[Tensor] = []
        self.is_kept = False  # whether a later tape leads through this one

    def for_followers(self) -> tuple[Any, ...]:
        if self.edges is not None:
            raise GlobalModeError(f"backward() {world.LOST_ROWS}")
        return (Tape,)

    def leaf_for(self, value: Any) -> Any:
        if not _needs_grad(value):
            return value
        self.leaves.append(_without_history(value).requires_grad_())
        return self.leaves[-1]

    def record(self, outputs: Sequence[Any]) -> None:
        self.edges = [get_gradient_edge(output) if _needs_grad(output) else None for output in outputs]


def _without_history(value: Any) -> Any:
    if isinstance(value, GlobalTensor):
        return versioned_with(value, value) if value.requires_grad else value
    if not _needs_grad(value):
        return value
    is_weight = isinstance(value, nn.Parameter) or isinstance(_torch.base(value), nn.Parameter)
    return nn.Parameter(value, requires_grad=False) if is_weight else value.detach()


def forward(
    replayer: Replayer, inputs: list[Any], state: Weights, around: ambient.Surroundings, tape: Tape | None
) -> list[Any]:
    """On every rank."""
    with ambient.within(around) if world.rank() else ExitStack():
        if tape is None:
            return replayer.with_state(inputs, state) if world.rank() else replayer(inputs)
        with _without_autocast_cache():
            outputs = replayer.with_state(
                list(map(tape.leaf_for, inputs)), Weights(map(tape.leaf_for, state))
            )
    by_index = dict(zip(replayer.graph.outputs, outputs))
    tape.record([by_index[index] for index in _differentiable(replayer)])
    return list(map(_without_history, outputs))


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """It would keep a cast of each stand-in until the script leaves autocast."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def backward(tape: Tape, grads: list[Any], keeps: bool, sums: bool, second: Tape | None) -> list[Any]:
    """On every rank: the gradient of each of the tape's leaves, and then what was summed for each.

    With `sums`, plain weights' gradients are summed while the pass goes on. With `second`, the gradients'
    own graph goes on that tape. Autograd stores none of them: the leader's pass is nested in another, and
    would reach the leaves in another order than a follower's.
    """
    if tape.edges is None:
        raise GlobalModeError("the forward pass of this backward() has failed in another rank's rows.")
    if second is not None:
        second.leaves, tape.is_kept, second.is_kept = list(tape.leaves), True, True
        grads = list(map(second.leaf_for, grads))
    pairs = [(edge, grad) for edge, grad in zip(tape.edges, grads) if edge is not None and grad is not None]
    edges, given = [edge for edge, _ in pairs], [grad for _, grad in pairs]
    results: Sequence[Any] = [None] * len(tape.leaves)
    # Another thread would be outside the command.
    with torch.autograd.set_multithreading_enabled(False), accumulator.for_tape(sums):
        if pairs:
            keeps = keeps or tape.is_kept
            results = torch.autograd.grad(edges, tape.leaves, given, keeps, bool(second), allow_unused=True)
    if second is not None:
        second.record(results)
    return [*map(_without_history, results), *map(_take_gradient, tape.leaves)]


def _take_gradient(leaf: Tensor) -> Tensor | None:
    grad, leaf.grad = leaf.grad, None
    return grad


def _attached(tape: Tape, outputs: list[Any], inputs: Any) -> Any:
    with torch.enable_grad():
        return _Node.apply(tape, outputs, *inputs) if outputs else ()  # type: ignore[no-untyped-call]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, outputs: list[Any], *inputs: Tensor) -> Any:
        ctx.tape = tape
        ctx.save_for_backward(*inputs)  # for their history, should the backward pass need a graph itself
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        second = Tape() if torch.is_grad_enabled() else None
        with _torch.no_torch_function():
            keeps, sums, count = _torch.keeps_graph(), _torch.is_plain_backward(), len(ctx.tape.leaves)
            both = commands.replay(backward, ctx.tape, list(grads), keeps, sums, second)
            results = [b if a is None else a if b is None else a + b for a, b in zip(both, both[count:])]
            if second is not None:
                results = _attached(second, results, [*ctx.saved_tensors, *filter(_needs_grad, grads)])
        return None, None, *results

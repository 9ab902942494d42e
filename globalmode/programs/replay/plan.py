"""What lowering has to know of a graph as a whole. All ranks come to the same answers."""

from collections import defaultdict
from dataclasses import dataclass

from globalmode.comm import world
from globalmode.layouts import Placement
from globalmode.programs import graph as nodes
from globalmode.programs.graph import UNREAD, Graph, Node, Refused, Value


@dataclass
class Plan:
    """Positions are those of `nodes`."""

    nodes: list[Node]
    by_engine: set[int]
    """The calls that are made on global tensors."""
    joined: set[int]
    """The values that are needed as global tensors, or as tensors for the caller."""
    written: set[int]
    """The values that own memory which some call writes to."""
    vote_at: int
    """Up to here a rank can give up without the others knowing."""
    count_at: int
    """Up to here each rank works by itself, so it need not wait for the others' votes."""
    commit_at: int
    """The first call that writes to an input or a weight. After it there is no going back to the Python."""
    placement: Placement | None
    """Where gradients are summed, if the graph has any."""
    compared: list[int]
    """The plain inputs and state on which global values depend."""


def make_plan(graph: Graph) -> Plan:
    steps = _without_unused_numbers(graph)
    given = {*graph.inputs, *graph.state}
    tensors = [value for value in graph.values if value is not None]
    last_write = {graph.root(index): at for at, node in enumerate(steps) for index in node.writes}
    commit_at = min(
        (at for at, node in enumerate(steps) if not given.isdisjoint(map(graph.root, node.writes))),
        default=len(steps),
    )
    if any(node.read != UNREAD or node.has_data_shape for node in steps[commit_at:]):
        raise Refused("it depends on a tensor's values after it has written to an input or a buffer")
    has_gradients = graph.is_shared and any(
        graph.tensor(index).requires_grad for node in graph.calls for index in node.results + node.writes
    )
    placements = {value.sharding.layout.placement.with_type("cpu") for value in tensors if value.sharding}
    is_everywhere = len(placements) <= 1 and all(len(p.flat) == world.world_size() for p in placements)
    if has_gradients and not is_everywhere:
        raise Refused("it needs gradients, and some of its tensors are not on all ranks")
    if graph.is_dynamic and (commit_at < len(steps) or not is_everywhere):
        raise Refused("its sizes cannot be left open")

    # A rank without rows skips a call. It would then lack its sizes, and its collectives in backward.
    irregular = {
        index
        for index, value in enumerate(graph.values)
        if value is not None
        and (has_gradients or graph.is_dynamic)
        and _is_irregular(value, graph.is_dynamic)
    }
    by_engine = {
        at
        for at, node in enumerate(steps)
        if node.settings and not (node.is_local and irregular.isdisjoint(node.operands + node.results))
    }
    by_engine = _with_shared_memory(graph, steps, by_engine, last_write, has_gradients)
    joined = {index for at in by_engine for index in steps[at].operands} | set(graph.outputs)
    alone = next(
        (at for at, node in enumerate(steps) if at in by_engine or node.draws or node.gathers), len(steps)
    )
    checks = [at for at, node in enumerate(steps[: min(alone, commit_at)]) if node.checks_values]
    return Plan(
        steps,
        by_engine,
        {index for index in joined if graph.values[index] is not None},
        set(last_write),
        max(checks, default=-1) + 1,
        min(alone, commit_at),
        commit_at,
        placements.pop() if has_gradients else None,
        _compared(graph, given),
    )


def _is_irregular(value: Value, is_dynamic: bool) -> bool:
    is_cyclic = value.sharding is not None and value.sharding.cycles > 1
    return (is_cyclic and is_dynamic) or any(0 in extents for extents in value.cuts.values())


def _without_unused_numbers(graph: Graph) -> list[Node]:
    used, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.settings is not None or node.read != UNREAD or not used.isdisjoint(node.results):
            used.update(node.operands)
            kept.append(node)
    return kept[::-1]


def _with_shared_memory(
    graph: Graph, steps: list[Node], by_engine: set[int], last_write: dict[int, int], has_gradients: bool
) -> set[int]:
    """Add all views and writes of memory that the engine knows of.

    The engine keeps copies and version counters in step with a tensor's memory, so a write into memory that
    it has seen must go through it.
    """
    members: dict[int, list[Value]] = defaultdict(list)
    touching: dict[int, set[int]] = defaultdict(set)
    for at, node in enumerate(steps):
        for index in node.results + node.writes:
            if graph.values[index] is not None and node.func is not nodes.split:
                members[graph.root(index)].append(graph.tensor(index))
                touching[graph.root(index)] |= (
                    {at} if index in node.writes or graph.root(index) != index else set()
                )
    while True:
        known = {*graph.inputs, *graph.state}
        for at in by_engine:
            roots = [
                graph.root(i) for i in steps[at].operands + steps[at].results if graph.values[i] is not None
            ]
            known.update(root for root in roots if at <= last_write.get(root, -1))
        added: set[int] = set()
        for root in known & last_write.keys():
            group = [graph.tensor(root), *members[root]]
            if group[0].sharding is not None:
                added |= touching[root] - by_engine
            elif any(value.sharding or (has_gradients and value.requires_grad) for value in group):
                raise Refused("it writes to a plain tensor that a global one or a gradient depends on")
        if not added:
            return by_engine
        by_engine |= added


def _compared(graph: Graph, given: set[int]) -> list[int]:
    behind: dict[int, set[int]] = {index: {index} for index in given}
    met: set[int] = set()
    for node in graph.calls:
        tensors = [index for index in node.operands if graph.values[index] is not None]
        sources = {s for i in tensors if graph.tensor(i).sharding is None for s in behind.get(i, ())}
        if any(graph.tensor(index).sharding for index in tensors + node.results):
            met |= sources.difference(map(graph.root, node.writes))
        else:
            behind |= {index: sources | behind.get(index, set()) for index in node.results + node.writes}
    return sorted(met)

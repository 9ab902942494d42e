"""A functional graph as data, for a leader to send. Pickling a `GraphModule` would trace its code again."""

from operator import attrgetter
from typing import Any, NamedTuple

from torch import fx

from globalmode.programs.graph import Ref


class Step(NamedTuple):
    """A node, with a `Ref` for each node among its arguments. A constant's `target` is its value."""

    op: str
    target: Any
    args: Any
    kwargs: Any


def steps_of(module: fx.GraphModule) -> list[Step]:
    refs: dict[Any, Any] = {node: Ref(position) for position, node in enumerate(module.graph.nodes)}
    return [
        Step(
            node.op,
            attrgetter(str(node.target))(module) if node.op == "get_attr" else node.target,
            *fx.node.map_aggregate((node.args, node.kwargs), lambda v: refs[v] if type(v) is fx.Node else v),
        )
        for node in refs
    ]


def graph_of(steps: list[Step]) -> fx.GraphModule:
    graph, constants = fx.Graph(), {}
    nodes: list[fx.Node] = []

    def resolved(value: Any) -> Any:
        return nodes[value.index] if type(value) is Ref else value

    for op, target, *given in steps:
        if op == "get_attr":
            name = f"constant{len(nodes)}"
            constants[name], target = target, name
        args, kwargs = fx.node.map_aggregate(given, resolved)
        nodes.append(graph.create_node(op, target, args, kwargs))
    return fx.GraphModule(constants, graph)

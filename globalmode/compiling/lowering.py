"""From a functional graph on whole tensors to this rank's graph on pieces.

There is no second set of rules: the graph runs through the ordinary dispatch on global tensors whose pieces
are fake, and what happens to the pieces is recorded.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from globalmode import _torch
from globalmode._torch import compiler
from globalmode.arguments import name_of, operands
from globalmode.comm import agreement, tracing
from globalmode.comm.source_lines import caller
from globalmode.compiling import as_strided, boxing_op, markers
from globalmode.dispatch import GlobalTensor
from globalmode.engine import sharded_weights, value_checks
from globalmode.engine.ops import by_rule
from globalmode.engine.ops.fallback import run_whole
from globalmode.engine.propagation.decisions import decide
from globalmode.mode.block import Block
from globalmode.tensor.metadata import base_spec_of, spec_of, storage_key, view_of
from globalmode.tensor.pieces import base_piece_of
from globalmode.tensor.spec import TensorSpec
from globalmode.tensor.view_geometry import ViewGeometry
from globalmode.tensor.wrapping import wrap

aten = torch.ops.aten


class Unsupported(Exception):
    """Why a graph cannot be compiled in pieces."""


class Output(NamedTuple):
    """Where one result comes from: a tensor that the rank's graph returns or takes, or a view of it."""

    position: int
    is_input: bool = False
    geometry: ViewGeometry | None = None


@dataclass
class Lowered:
    """One rank's graph. From a token and pieces, it gives a token, a piece per spec, and draws."""

    graph: fx.GraphModule = field(init=False)
    specs: list[TensorSpec | None] = field(default_factory=list)  # None for a plain tensor
    outputs: list[Any] = field(default_factory=list)  # an Output in place of each tensor
    events: list[Any] = field(default_factory=list)  # for gm.trace()
    draws: list[str] = field(default_factory=list)
    is_shared: bool = False  # whether all ranks must run it
    checks_values: bool = False  # see `engine.value_checks`
    reads_offsets: bool = False  # whether its inputs have to start where their memory does
    compared: list[int] = field(default_factory=list)  # plain inputs that global results depend on

    def add(self, event: Any) -> None:
        self.events.append(event)


class Evaluator(fx.Interpreter):
    """Runs a functional graph on plain and global tensors: real ones, or fake ones if given a chain."""

    def __init__(self, graph: fx.GraphModule, block: Block, chain: boxing_op.Chain | None = None) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.block, self.chain = block, chain
        self.is_shared = False
        self.sources: dict[fx.Node, dict[fx.Node, None]] = {}  # the inputs behind each plain value
        self.met: dict[fx.Node, None] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        behind = {source: None for given in n.all_input_nodes for source in self.sources.get(given, ())}
        spread = [tensor for tensor in operands([value]) if isinstance(tensor, GlobalTensor)]
        if spread:
            self.is_shared |= not all(tensor.global_layout.is_broadcast for tensor in spread)
            self.met |= behind if n.op != "output" else {}
        else:
            self.sources[n] = {n: None} if n.op == "placeholder" else behind
        return value

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # The dispatch looks for tensors in lists, and fx has a class of its own for those.
        args = tuple(list(value) if isinstance(value, list) else value for value in args)
        if target in markers.OPS:
            return markers.apply(target, self.block, *args)
        if target in (aten.view.default, aten._unsafe_view.default):
            return args[0].reshape(args[1])  # an input that was a view has become dense
        if not any(isinstance(tensor, GlobalTensor) for tensor in operands(args, kwargs)):
            result = target(*args, **kwargs)
            if (count := flop_registry.get(getattr(target, "overloadpacket", None))) is not None:
                flops = count(*args, **kwargs, out_val=result)
                tracing.record_work(flops, flops, is_split=False)
            return result
        if target is aten._native_batch_norm_legit_functional.default:
            statistics = [tensor.clone() for tensor in args[3:5]]
            return *aten.native_batch_norm.default(*args[:3], *statistics, *args[5:]), *statistics
        # On pieces this becomes an exponential draw, which a backend would make with its own generator.
        if target is aten.multinomial.default and self.chain is not None:
            return run_whole(target, args, kwargs)
        if self.chain is None:
            return target(*args, **kwargs)
        token = self.chain.token
        try:
            return target(*args, **kwargs)
        except Exception as error:
            if not compiler.is_about_values(error):
                raise
        # A decomposition wanted to look at values, such as indices. Drop its collectives and do without it.
        self.chain.token = token
        try:
            decision, tensors = decide(target, args, kwargs)
        except sharded_weights.NeedsWhole as needed:
            args, kwargs = sharded_weights.with_whole(needed.weights, args, kwargs)
            decision, tensors = decide(target, args, kwargs)
        return by_rule.run(decision, target, args, kwargs, tensors)


def _batch_statistics(x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, _: float) -> Any:
    if running_mean is not None or running_var is not None:
        return NotImplemented
    return torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)[::-1]


# Ops that the dispatch runs on pieces, and that backends do not know.
_REPLACEMENTS = {aten.batch_norm_update_stats.default: _batch_statistics}


def lower(graph: fx.GraphModule, block: Block, inputs: Sequence[Any]) -> Lowered:
    """`inputs` are real, and own their memory if they are global. Only their specs count."""
    lowered = Lowered()
    specs = [spec_of(value) if isinstance(value, GlobalTensor) else None for value in inputs]
    is_tensor = [isinstance(value, Tensor) for value in inputs]

    def fakes() -> list[Tensor]:
        return [
            boxing_op.token(),
            *(
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                if spec is None
                else spec.empty()
                for t, spec in zip(inputs, specs)
                if isinstance(t, Tensor)
            ),
        ]

    def on_pieces(token: Tensor, *pieces: Tensor) -> list[Tensor]:
        stream = iter(pieces)
        held = [next(stream) if flag else value for flag, value in zip(is_tensor, inputs)]
        values = [piece if spec is None else wrap(piece, spec) for piece, spec in zip(held, specs)]
        with boxing_op.recording(token) as chain:
            evaluator = Evaluator(graph, block, chain)
            results = evaluator.run(*values, enable_io_processing=False)
        positions = {node: i for i, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        lowered.compared = [positions[node] for node in evaluator.met if is_tensor[positions[node]]]
        lowered.is_shared = evaluator.is_shared
        return [chain.token, *_describe(results, values, lowered)]

    checks_before = value_checks.made
    with agreement.muted(), tracing.only(lowered):
        lowered.graph = compiler.record_graph(on_pieces, fakes, _REPLACEMENTS)
    lowered.checks_values = value_checks.made > checks_before
    _return_draws(lowered)
    lowered.graph.graph.eliminate_dead_code()
    lowered.reads_offsets = not as_strided.without_strides(lowered.graph.graph)
    lowered.graph.recompile()
    return lowered


def report(lowered: Lowered) -> None:
    """Tell `gm.trace()` of one run's arithmetic and fallbacks. Its collectives speak for themselves."""
    for event in lowered.events:
        tracing.emit(type(event)(**vars(event) | {"source": caller()}))


def _describe(results: Sequence[Any], inputs: Sequence[Any], lowered: Lowered) -> list[Tensor]:
    """Fill in how to build the results. A view is rebuilt from its base, so that it aliases as it should."""
    bases = {
        storage_key(value): Output(position, is_input=True)
        for position, value in enumerate(inputs)
        if isinstance(value, GlobalTensor)
    }
    returned: list[Tensor] = []

    def add(piece: Tensor, spec: TensorSpec | None) -> Output:
        returned.append(piece)
        lowered.specs.append(spec)
        return Output(len(returned) - 1)

    for result in results:
        if isinstance(result, GlobalTensor):
            storage = storage_key(result)
            if storage not in bases:
                bases[storage] = add(base_piece_of(result), base_spec_of(result))
            result = bases[storage]._replace(geometry=view_of(result))
        elif isinstance(result, Tensor):
            result = add(result, None)
        lowered.outputs.append(result)
    return returned


def draws_in(graph: fx.Graph) -> list[fx.Node]:
    """The random ops. Attention and recurrent kernels carry their tag whether or not they drop anything."""
    return [
        node
        for node in graph.nodes
        if _torch.is_op(node.target)
        and torch.Tag.nondeterministic_seeded in node.target.tags
        and not any(word in name_of(node.target) for word in ("attention", "rnn", "lstm", "gru"))
    ]


def _return_draws(lowered: Lowered) -> None:
    """Return a few numbers of each draw, for the ranks to compare.

    That also keeps a backend from dropping a draw on a rank that has no rows, whose generator would lag.
    """
    graph = lowered.graph.graph
    output, samples = graph.output_node(), []
    for node in draws_in(graph):
        lowered.draws.append(name_of(node.target))  # type: ignore[arg-type]
        value = compiler.traced_value(node)
        with graph.inserting_before(node.next):
            if not isinstance(value, Tensor):
                node, value = graph.call_function(operator.getitem, (node, len(value) - 1)), value[-1]
            for dim in range(value.ndim):
                node = graph.call_function(
                    aten.slice.Tensor, (node, dim, 0, 64 if dim == value.ndim - 1 else 1)
                )
            samples.append(graph.call_function(aten.clone.default, (node,)))
    output.args = ([*output.args[0], *samples],)  # type: ignore[misc]

"""From a graph on whole shapes to one Python function on this rank's pieces.

In the function, `v3` is this rank's piece of value 3, and `g3` is the tensor as the engine and the caller
know it. Each form is made when a line first needs it. A sharded weight has no piece, and is `w3` within a
call that gathers it.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode.arguments import operands
from globalmode.comm import world
from globalmode.comm.source_lines import SourceLine
from globalmode.custom_op.definition import SHORTCUTS
from globalmode.dispatch import flops
from globalmode.engine import locality
from globalmode.layouts import Layout
from globalmode.programs import graph as nodes
from globalmode.programs.graph import UNREAD, Graph, Node, Ref, Settings
from globalmode.programs.replay.pieces import Miss, Pattern, counted, enter, joined, leave, piece, share_of
from globalmode.programs.replay.plan import Plan
from globalmode.programs.replay.sharded import with_whole
from globalmode.tensor import strides
from globalmode.tensor.sharding import Sharding, all_ranks
from globalmode.tensor.spec import make_spec

GROUP_BYTES = 4 << 20
"""Weights hand on their gradients in groups of this size, which can be summed while backward goes on."""

_VARIABLE = re.compile(r"\b[vg]\d+\b")
_HELPERS = {
    function.__name__: function
    for function in (Miss, piece, joined, enter, leave, share_of, counted, operands, locality.copied)
} | {"with_whole": with_whole}


class WorkSite(NamedTuple):
    """Arithmetic to report: this rank does `own` in every `total` of it."""

    source: SourceLine | None
    is_split: bool
    own: int
    total: int


class Lowered(NamedTuple):
    function: Callable[..., Any]
    """Takes a `Run` and the inputs. Gives the outputs, and one process's flops for each of `work`."""
    work: list[WorkSite]
    text: str
    state_names: list[str]

    def bind(self, state: Iterable[Tensor | None]) -> None:
        """Give the function its weights, which it reads as globals."""
        self.function.__globals__.update(zip(self.state_names, state))


def lower(graph: Graph, plan: Plan) -> Lowered:
    return _Lowering(graph, plan).lowered()


class _Lowering:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.lines: list[str] = []
        self.constants: dict[str, Any] = dict(_HELPERS)
        self.pieces: dict[int, str] = {}
        self.patterns: dict[Any, Pattern] = {}
        self.wholes = {i: f"g{i}" for i in graph.inputs} | {i: f"s{i}" for i in graph.state}
        self.makers = {index: node for node in plan.nodes for index in node.results}
        self.settings = graph.settings
        self.has_voted = not graph.is_shared
        self.done: dict[str, str] = {}  # the variable that holds each expression without effects
        self.work: dict[WorkSite, list[str]] = {}
        self.joined_in = Counter(map(graph.root, plan.joined))
        self.groups = self._weight_groups()

    def lowered(self) -> Lowered:
        for at, node in enumerate([*self.plan.nodes, None]):
            if at == self.plan.vote_at and not self.has_voted:
                self.lines.append("run.vote()")
                self.has_voted = True
            if at == self.plan.count_at and self.graph.is_shared:
                self.lines.append("run.count_votes()")
            if node is None:
                break
            if at == self.plan.commit_at:
                self.lines.append("run.is_committed = True")
            if node.settings is None:
                self._number(node)
            else:
                self._call(node, by_engine=at in self.plan.by_engine)
        outputs = ", ".join(map(self.whole, self.graph.outputs))
        work = ", ".join(f"sum([{', '.join(terms)}])" for terms in self.work.values())
        self.lines.append(f"return [{outputs}], [{work}]")
        inputs = "".join(f", g{index}" for index in self.graph.inputs)
        text = "\n    ".join([f"def program(run{inputs}):", *_with_deletions(self.lines)])
        exec(compile(text, "<program>", "exec"), self.constants)
        return Lowered(
            self.constants.pop("program"), list(self.work), text, [f"s{i}" for i in self.graph.state]
        )

    # Names for values

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def pattern(self, index: int) -> Pattern:
        value = self.graph.tensor(index)
        key = sharding, *_ = (
            value.sharding,
            value.dtype,
            value.device_type,
            value.shape,
            value.stride,
            value.lopsided,
        )
        if key not in self.patterns:
            placement = (self.plan.placement or all_ranks("cpu")).with_type(value.device_type)
            sharding = sharding or Sharding(Layout.whole(placement, value.shape))
            spec = make_spec(sharding, value.dtype, strides.dense(value.shape, value.stride), value.lopsided)
            self.patterns[key] = Pattern(spec, is_plain=value.sharding is None)
        return self.patterns[key]

    def _has_gradient(self, index: int) -> bool:
        value = self.graph.values[index]
        return value is not None and value.requires_grad and self.plan.placement is not None

    def _has_two_forms(self, index: int) -> bool:
        value = self.graph.values[index]
        return value is not None and (value.sharding is not None or self._has_gradient(index))

    def piece(self, index: int) -> str:
        if index in self.pieces:
            return self.pieces[index]
        if not self._has_two_forms(index):
            return self.wholes[index]
        if self.graph.tensor(index).is_stored:
            return f"w{index}"
        if self.plan.placement is None:
            self.lines.append(f"v{index} = piece({self.wholes[index]}, {self.constant(self.pattern(index))})")
            self.pieces[index] = f"v{index}"
        else:
            group = self.groups.get(index, [index])
            patterns, tensors = list(map(self.pattern, group)), ", ".join(self.wholes[i] for i in group)
            self.pieces |= {i: f"v{i}" for i in group}
            self.lines.append(
                f"[{', '.join(f'v{i}' for i in group)}] = enter({self.constant(patterns)}, {tensors})"
            )
        return self.pieces[index]

    def whole(self, index: int) -> str:
        if index in self.wholes:
            return self.wholes[index]
        if not self._has_two_forms(index):
            return self.pieces[index]
        value, root = self.graph.tensor(index), self.graph.root(index)
        is_all = math.prod(value.shape) == math.prod(self.graph.tensor(root).shape)
        is_alone = self.joined_in[root] == 1 and root not in self.wholes and root not in self.plan.written
        if root == index or (is_alone and is_all and strides.is_dense(value.shape, value.stride)):
            how = "joined" if self.plan.placement is None else "leave"
            self.lines.append(f"g{index} = {how}({self.pieces[index]}, {self.constant(self.pattern(index))})")
            self.wholes[index] = f"g{index}"
        else:  # The engine makes the view again, so that it shares memory as in one process.
            self._call(self.makers[index], by_engine=True)
        return self.wholes[index]

    def _weight_groups(self) -> dict[int, list[int]]:
        local = [node for at, node in enumerate(self.plan.nodes) if at not in self.plan.by_engine]
        weights = {i for i in self.graph.state if not self.graph.tensor(i).is_stored} - self.plan.written
        used = dict.fromkeys(i for node in local if node.settings for i in node.operands if i in weights)
        groups, group, size = {}, list[int](), 0
        for index in filter(self._has_gradient, used):
            value = self.graph.tensor(index)
            size += (own := math.prod(value.shape) * value.dtype.itemsize)
            if size > GROUP_BYTES:
                group, size = [], own
            group.append(index)
            groups[index] = group
        return groups

    def _text(self, value: Any, name: Callable[[int], str]) -> str:
        kind = type(value)
        if kind is Ref:
            return name(value.index)
        if kind is torch.device:
            return self.constant(world.local_device(value.type))
        if kind in (int, bool, type(None)):
            return repr(value)
        if not nodes.indices_in([value]):
            return self.constant(value)
        if kind is slice:
            return f"slice{self._text((value.start, value.stop, value.step), name)}"
        items = "".join(f"{self._text(item, name)}, " for item in value)
        return f"[{items}]" if kind is list else f"({items})"

    def _arguments(self, node: Node, name: Callable[[int], str]) -> str:
        texts = [self._text(value, name) for value in node.args]
        return ", ".join(texts + [f"{key}={self._text(value, name)}" for key, value in node.kwargs.items()])

    def _once(self, expression: str) -> str:
        if expression not in self.done:
            self.done[expression] = f"n{len(self.done)}"
            self.lines.append(f"{self.done[expression]} = {expression}")
        return self.done[expression]

    def _require(self, condition: str) -> None:
        if condition not in self.done:
            self.done[condition] = ""
            self.lines.append(f"if not ({condition}): raise Miss")

    def _share(self, index: int, dim: int) -> tuple[int, int, int]:
        """Of every `total` elements along a split dimension, this rank holds `own`, from `start` on."""
        value = self.graph.tensor(index)
        assert value.sharding is not None
        unit = math.gcd(*value.cuts[dim]) or 1
        start, stop = (value.sharding.layout.region(world.rank()) or [(0, 0)] * len(value.shape))[dim]
        return start // unit, (stop - start) // unit, value.shape[dim] // unit

    # Nodes

    def _number(self, node: Node) -> None:
        first = node.args[0].index if type(node.args[0]) is Ref else None
        if node.func is nodes.size and first is not None:
            dim, is_piece = node.args[1], first in self.pieces
            expression = f"{(self.pieces if is_piece else self.wholes)[first]}.shape[{dim}]"
            if is_piece and dim in self.graph.tensor(first).cuts:
                _, own, total = self._share(first, dim)
                expression += f" // {own} * {total}"
        else:
            names = self._arguments(node, lambda index: self.pieces.get(index) or self.wholes[index])
            expression = f"{self._function(node.func)}({names})"
        if node.read == UNREAD:
            self.pieces[node.results[0]] = self._once(expression)
        else:
            self._require(
                f"{expression} is {node.read}"
                if node.read in ("True", "False")
                else f"repr({expression}) == {self.constant(node.read)}"
            )

    def _function(self, func: Any) -> str:
        self.constants[name := f"f{id(func):x}"] = func
        return name

    def _call(self, node: Node, by_engine: bool) -> None:
        names = self.wholes if by_engine else self.pieces
        for index in node.operands:
            (self.whole if by_engine else self.piece)(index)
        if node.settings != self.settings:
            assert isinstance(node.settings, Settings)
            self.settings = node.settings
            self.lines.append(f"run.switch({self.constant(node.settings)})")
        expression = self._on_engine(node) if by_engine else self._on_pieces(node)
        if node.gathers and not by_engine:
            expression = self._gathering(node, expression)
        targets = [f"{'g' if by_engine else 'v'}{index}" for index in node.results]
        if node.read != UNREAD:
            line = f"if repr({expression}) != {self.constant(node.read)}: raise Miss"
        elif not targets:
            line = expression
        elif node.returns == "one":
            line = f"{targets[0]} = {expression}"
        else:
            expression = f"operands([{expression}])" if node.returns == "nested" else expression
            if self.graph.is_dynamic or node.has_data_shape:
                expression = f"counted({expression}, {len(targets)})"
            line = f"[{', '.join(targets)}] = {expression}"
        if node.checks_values and self.has_voted and self.graph.is_shared:
            is_spread = not by_engine and any(map(self._is_global, node.operands))
            line = f"with run.checking({is_spread}):\n        {line}"
        self.lines.append(line)
        names.update(zip(node.results, targets))
        self._after(node, targets, by_engine)

    def _after(self, node: Node, targets: list[str], by_engine: bool) -> None:
        for index, target in zip(node.results, targets):
            value = self.graph.tensor(index)
            if node.has_data_shape:
                self._require(f"{target}.shape == {value.shape}")
            if by_engine and value.sharding is None:
                self.lines.append(f"{target} = run.plain({target})")
        if node.draws and not by_engine and self.graph.is_shared:
            for drawn in [*targets, *map(self.piece, node.writes)][:1]:
                self.lines.append(f"run.compare_draw({drawn}, {self.constant(node.func.__name__)})")
        if node.work is not None and not by_engine:
            self._count(node, node.work)
        if by_engine:  # Pieces that were taken from this memory may be copies.
            roots = set(map(self.graph.root, node.writes))
            for index in [i for i in self.pieces if roots and i in self.wholes and self._has_two_forms(i)]:
                if self.graph.root(index) in roots:
                    del self.pieces[index]

    def _is_global(self, index: int) -> bool:
        value = self.graph.values[index]
        return value is not None and value.sharding is not None

    def _on_engine(self, node: Node) -> str:
        source = self.constant(node.source)
        if node.func is nodes.split:
            return (
                f"run.split({self.whole(node.operands[0])}, {self.constant(self.pattern(node.results[0]))})"
            )
        return f"run.engine({source}, {self._function(node.func)}, {self._arguments(node, self.whole)})"

    def _on_pieces(self, node: Node) -> str:
        made = [
            self.pattern(index).example for index in node.results or node.writes if self._is_global(index)
        ]
        if made and all(
            0 in spec.piece_shape and (0 not in spec.shape or len(spec.shape) != len(spec.piece_shape))
            for spec in made
        ):
            empties = ", ".join(f"{self.constant(spec)}.empty()" for spec in made)
            return empties if node.returns == "one" else f"[{empties}]"
        if node.func is nodes.split:
            return self._split(node)
        if node.func is locality.reshape:
            expression = self._reshape(node)
        else:
            func = node.func if node.kwargs else SHORTCUTS.get(node.func, node.func)
            expression = f"{self._function(func)}({self._arguments(node, self.piece)})"
        if (
            made
            and node.func.__name__ in locality.MAY_NOT_COPY
            and self.graph.root(node.results[0]) == node.results[0]
        ):
            roots = {node.results[0], self.graph.root(node.operands[0])}
            if self.joined_in[node.results[0]] or not roots.isdisjoint(self.plan.written):
                source = self.piece(node.operands[0])
                return f"copied({expression}, {source})"
        return expression

    def _gathering(self, node: Node, expression: str) -> str:
        patterns = []
        for index, dtype in node.gathers:
            spec = self.pattern(index).example
            whole = Sharding(Layout.whole(spec.layout.placement, spec.shape))
            patterns.append(Pattern(make_spec(whole, dtype, spec.stride)))
        names, weights = (
            ", ".join(name(index) for index, _ in node.gathers) for name in (self.piece, self.whole)
        )
        has_gradients = self.plan.placement is not None
        return (
            f"with_whole(lambda {names}: {expression}, {self.constant(patterns)}, {has_gradients}, {weights})"
        )

    def _split(self, node: Node) -> str:
        whole, samples, result = self.piece(node.operands[0]), node.args[1], node.results[0]
        value, expression = self.graph.tensor(result), whole
        for dim in value.cuts:
            start, own, total = self._share(result, dim)
            unit: Any = value.shape[dim] // total
            if self.graph.is_dynamic:
                size = self._once(f"{whole}.shape[{dim}]")
                if samples is not None:
                    self._require(
                        f"{size} == {samples}" if samples == value.shape[dim] else f"{size} % {samples} == 0"
                    )
                unit = self._once(f"share_of({size}, 1, {total})")
            expression += f".narrow({dim}, {start} * {unit}, {own} * {unit})"
        return expression

    def _reshape(self, node: Node) -> str:
        source, result = self.piece(node.operands[0]), node.results[0]
        root = self.graph.root(result)
        how = "view" if root != result and root in self.plan.written else "reshape"
        if not self.graph.is_dynamic:
            return f"{source}.{how}({self.pattern(result).example.piece_shape})"
        first, *rest = [self._text(size, self.piece) for size in node.args[1]]
        _, own, total = self._share(result, 0)
        if first == "-1":
            self._require(f"{source}.numel() % ({' * '.join([str(own), *rest])}) == 0")
        else:
            first = self._once(f"share_of({first}, {own}, {total})")
        return f"{source}.{how}({', '.join([first, *rest])})"

    def _count(self, node: Node, work: nodes.Work) -> None:
        """Arithmetic grows with the result, and with the length that a product sums over."""
        result = (node.results or node.writes)[0]
        spec = self.pattern(result).example
        own, total = math.prod(spec.piece_shape), math.prod(spec.shape) or 1
        unit = math.gcd(own, total)
        site = WorkSite(None if work.is_split else node.source, work.is_split, own // unit, total // unit)
        term = str(work.flops)
        if self.graph.is_dynamic and own:
            scale, recorded = f"{self.piece(result)}.numel()", own
            is_attention = node.func is F.scaled_dot_product_attention
            if is_attention or node.func in flops.PRODUCTS:
                operand, dim = (node.operands[1], -2) if is_attention else (node.operands[0], -1)
                name = self.whole if self.graph.tensor(operand).is_stored else self.piece
                scale += f" * {name(operand)}.shape[{dim}]"
                recorded *= self.graph.tensor(operand).shape[dim]
            term = self._once(f"{scale} * {work.flops} // {recorded}")
        self.work.setdefault(site, []).append(term)


def _with_deletions(lines: Sequence[str]) -> list[str]:
    """Free each tensor after its last use, as the Python would have by the end of a layer."""
    seen: set[str] = set(_VARIABLE.findall(lines[-1]))
    result = [lines[-1]]
    for line in reversed(lines[:-1]):
        if last := sorted(set(_VARIABLE.findall(line)) - seen):
            result.append(f"del {', '.join(last)}")
            seen.update(last)
        result.append(line)
    return result[::-1]

"""Running a functional forward or backward graph: lowered and compiled once for each set of layouts."""

import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from globalmode import _torch
from globalmode._torch import compiler
from globalmode.comm import agreement, source_lines, tracing
from globalmode.comm.agreement import checksums
from globalmode.compiling import boxing_op, portable
from globalmode.compiling.lowering import Evaluator, Lowered, Output, lower, report
from globalmode.dispatch import GlobalTensor
from globalmode.engine import commands, value_checks
from globalmode.engine.plain_tensors import compare_draw, compare_once
from globalmode.errors import Unsendable
from globalmode.mode.block import Block
from globalmode.tensor import strides
from globalmode.tensor.metadata import spec_of, stamp_of
from globalmode.tensor.pieces import piece_of
from globalmode.tensor.plain_marks import MARK
from globalmode.tensor.wrapping import as_base, wrap, wrap_view

Program = Callable[[list[Any]], list[Any]]


class Piecewise:
    """Takes a list of plain and global tensors, which it empties, and returns such a list."""

    def __init__(
        self, graph: fx.GraphModule, backend: Callable[..., Any], block: Block, is_backward: bool
    ) -> None:
        self.graph, self.backend, self.block, self.is_backward = graph, backend, block, is_backward
        self.name = f"a compiled {'backward' if is_backward else 'forward'} graph {_fingerprint(graph)}"
        self.programs: dict[tuple[Any, ...], Program] = {}

    def __call__(self, args: list[Any]) -> list[Any]:
        try:
            return commands.replay(_run_graph, self, args)
        except Unsendable:
            warnings.warn(
                "torch.compile: a graph runs op by op, because followers cannot be given its backend or one "
                "of its ops.",
                stacklevel=2,
            )
        with _torch.no_torch_function(), compiler.no_autocast(), torch.no_grad():
            return list(Evaluator(self.graph, self.block).run(*args, enable_io_processing=False))

    @cached_property
    def custom_ops(self) -> list[tuple[Any, bool]]:
        targets = {node.target for node in self.graph.graph.nodes if _torch.is_op(node.target)}
        return [(op, False) for op in targets if op.namespace not in ("aten", "prims")]

    def for_followers(self) -> tuple[Any, ...]:
        backend = compiler.without_debugging(self.backend)
        steps, config = portable.steps_of(self.graph), compiler.inductor_config()
        return _on_follower, steps, backend, config, self.block, self.is_backward

    def lower_and_run(self, args: list[Any]) -> list[Any]:
        with _torch.no_torch_function(), compiler.no_autocast(), torch.no_grad(), source_lines.pinned():
            # As bases, views from anywhere in their memory are served by one graph.
            inputs = [as_base(value) if type(value) is GlobalTensor else value for value in args]
            args.clear()
            key = tuple(
                spec_of(v) if type(v) is GlobalTensor else v.stride() if isinstance(v, Tensor) else v
                for v in inputs
            )
            if key not in self.programs:
                with _torch.untraced():
                    self.programs[key] = self._program(inputs)
            return self.programs[key](inputs)

    def _program(self, inputs: list[Any]) -> Program:
        specs = sorted(str(spec_of(value)) for value in inputs if isinstance(value, GlobalTensor))
        text = f"{self.name} on {', '.join(specs) or 'plain tensors'}"
        try:
            lowered = lower(self.graph, self.block, inputs)
        except Exception as error:
            warnings.warn(f"torch.compile: a graph runs op by op, because {summary(error)}.", stacklevel=2)
            return lambda inputs: self._op_by_op(text, inputs)
        with compiler.fresh_compilation():
            compiled = self.backend(lowered.graph, [piece.detach() for piece in _pieces(inputs, lowered)])
        return lambda inputs: self._run(text, lowered, compiled, inputs)

    def _op_by_op(self, text: str, inputs: list[Any]) -> list[Any]:
        self._agree(text, inputs, range(len(inputs)))
        return list(Evaluator(self.graph, self.block).run(*inputs, enable_io_processing=False))

    def _run(self, text: str, lowered: Lowered, compiled: Callable[..., Any], inputs: list[Any]) -> list[Any]:
        if lowered.is_shared:
            self._agree(text, inputs, lowered.compared)
        if tracing.listeners:
            report(lowered)
        try:
            _, *results = compiled(*_pieces(inputs, lowered))
        except Exception as error:
            if not lowered.is_shared:
                raise
            agreement.raise_everywhere(error)
        if lowered.checks_values:
            value_checks.make()
        if lowered.is_shared:
            for name, sample in zip(lowered.draws, results[len(lowered.specs) :]):
                compare_draw(sample, name)
        bases = [
            piece if spec is None else wrap(spec.conform(piece), spec)
            for piece, spec in zip(results, lowered.specs)
        ]
        return [
            _built(output, inputs, bases) if isinstance(output, Output) else output
            for output in lowered.outputs
        ]

    def _agree(self, text: str, inputs: Sequence[Any], compared: Sequence[int]) -> None:
        agreement.note(text)
        agreement.fold(sum(stamp_of(value) for value in inputs if type(value) is GlobalTensor))
        for position in () if self.is_backward else compared:
            value = inputs[position]
            is_plain = isinstance(value, Tensor) and type(value) is not GlobalTensor
            if is_plain and getattr(value.untyped_storage(), MARK, None) is not True:
                compare_once(value)


def _run_graph(piecewise: Piecewise, args: list[Any]) -> list[Any]:
    return piecewise.lower_and_run(args)


def _on_follower(
    steps: list[portable.Step], backend: Any, config: bytes | None, block: Block, is_backward: bool
) -> Piecewise:
    compiler.adopt_inductor_config(config)
    return Piecewise(portable.graph_of(steps), backend, block, is_backward)


def summary(error: Exception) -> str:
    """An exception from tracing, as the end of a sentence."""
    if compiler.is_about_values(error):
        return "a shape or a number in it depends on a tensor's values"
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _pieces(inputs: Sequence[Any], lowered: Lowered) -> list[Tensor]:
    pieces = [piece_of(t) if type(t) is GlobalTensor else t for t in inputs if isinstance(t, Tensor)]
    return [boxing_op.token(), *(map(_at_start, pieces) if lowered.reads_offsets else pieces)]


def _at_start(piece: Tensor) -> Tensor:
    if not piece.storage_offset():
        return piece
    memory = piece.as_strided([strides.span(piece.shape, piece.stride())], [1]).clone()
    return memory.as_strided(piece.shape, piece.stride())


def _built(output: Output, inputs: Sequence[Any], bases: Sequence[Any]) -> Any:
    base = (inputs if output.is_input else bases)[output.position]
    return base if output.geometry is None else wrap_view(base, output.geometry)


def _fingerprint(graph: fx.GraphModule) -> str:
    """The same on ranks that run the same ops with the same numbers, however they order their inputs."""

    def describe(value: Any) -> Any:
        return (
            "tensor"
            if isinstance(value, fx.Node)
            else value.type
            if isinstance(value, torch.device)
            else value
        )

    words = [
        f"{node.target}{fx.node.map_aggregate((node.args, tuple(node.kwargs.values())), describe)}"
        for node in graph.graph.nodes
        if node.op == "call_function"
    ]
    constants = [getattr(graph, str(node.target)) for node in graph.graph.find_nodes(op="get_attr")]
    with _torch.untraced():
        words += [str(checksums.checksum(c.cpu())) for c in constants if isinstance(c, Tensor) and c.numel()]
    return f"{zlib.crc32(' '.join(words).encode()):08x}"

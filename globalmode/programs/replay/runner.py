"""Running a lowered graph in step with the other ranks, and backing out of it if it does not hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import guards
from globalmode.comm import agreement, source_lines, tracing, world
from globalmode.comm.source_lines import SourceLine
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.engine import plain_tensors, value_checks
from globalmode.errors import GlobalModeError
from globalmode.programs.graph import Graph, Settings, split
from globalmode.programs.replay import cuda_graphs
from globalmode.programs.replay.lowering import lower
from globalmode.programs.replay.pieces import Miss, Pattern
from globalmode.programs.replay.plan import make_plan
from globalmode.tensor.metadata import stamp_of
from globalmode.tensor.plain_marks import are_compared
from globalmode.tensor.sharding import Sharding


class Outvoted(Miss):
    """Another rank has no program for this call, or another program."""


def _cast(choice: int) -> Callable[[], bool]:
    return (lambda: True) if world.world_size() == 1 else agreement.cast_vote(choice)


def vote_for_python() -> None:
    _cast(0)()


class Weights(list[Tensor]):
    """A program's state. Unlike a list it can be known by its identity, so that a leader need not list it."""


class Replayer:
    """A graph, lowered for this rank and bound to its weights."""

    def __init__(self, graph: Graph, state: Sequence[Tensor], name: str) -> None:
        self.plan = plan = make_plan(graph)
        self.graph, self.name = graph, name
        self.fingerprint = graph.fingerprint() if graph.is_shared else 0
        self.lowered, self.state = lower(graph, plan), Weights(state)
        self.lowered.bind(state)
        self.writes_outside = plan.commit_at < len(plan.nodes)
        self.compared_state = [t for index, t in zip(graph.state, state) if index in plan.compared]
        self.compared_inputs = [i for i, index in enumerate(graph.inputs) if index in plan.compared]
        self.generators = generators_of(graph)
        self._cuda_graph = None
        if cuda_graphs.is_wanted() and cuda_graphs.qualifies(graph, plan):
            self._cuda_graph = cuda_graphs.CudaGraph(partial(_without_vote, self.lowered.function))
        self._event = tracing.Replay(name)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The graph's outputs. Raises `Miss` on every rank, or on this one before it has voted."""
        run = Run(self, inputs)
        states = [generator.get_state() for generator in self.generators]
        try:
            try:
                if self._cuda_graph is None:
                    outputs, work = self.lowered.function(run, *inputs)
                else:
                    outputs, work = self._as_cuda_graph(run, self._cuda_graph)
            except Exception:
                run.count_votes()
                raise
            finally:
                run.contexts.close()
        except Exception as error:
            is_alone = not (run.has_voted or run.is_committed or run.is_voting)
            if isinstance(error, Miss) or is_alone:
                if is_alone and world.is_led and self.graph.is_shared:  # The others wait in this command.
                    vote_for_python()
                for generator, state in zip(self.generators, states):
                    generator.set_state(state)
                raise error if isinstance(error, Miss) else Miss from None
            if run.is_voting or isinstance(error, GlobalModeError):
                raise
            error.add_note(f"This was a replay of {self.name}. GLOBALMODE_DATA_PARALLEL=0 runs its Python.")
            if run.has_voted:
                agreement.raise_everywhere(error)
            raise
        if tracing.listeners:
            tracing.emit(self._event)
            for site, flops in zip(self.lowered.work, work):
                source = site.source or SourceLine("<unknown>", 0)
                tracing.emit(tracing.Work(flops, flops * site.own // site.total, site.is_split, source))
        return outputs  # type: ignore[no-any-return]

    @cached_property
    def written(self) -> list[int]:
        """The positions, among the inputs and then the state, of the tensors that it writes to."""
        given = self.graph.inputs + self.graph.state
        return [position for position, index in enumerate(given) if index in self.plan.written]

    @cached_property
    def cut_inputs(self) -> dict[int, Sharding]:
        """By position, the plain inputs of which it reads nothing but this rank's rows."""
        uses: dict[int, set[Sharding | None]] = {index: set() for index in self.graph.inputs}
        for node in self.graph.calls:
            cut = self.graph.tensor(node.results[0]).sharding if node.func is split else None
            for index in uses.keys() & node.operands:
                uses[index].add(cut if cut and cut.cycles == 1 and not cut.layout.is_partial else None)
        found = {}
        for position, (index, (cut, *others)) in enumerate(
            (i, list(each) or [None]) for i, each in uses.items()
        ):
            if cut and not others and self.graph.tensor(index).sharding is None and not self.written:
                found[position] = cut
        return found

    @cached_property
    def custom_ops(self) -> list[tuple[Any, bool]]:
        """Those that torch does not come with, each with whether autograd or autocast acts on it."""
        return [
            (node.func, self.plan.placement is not None or bool(node.settings and node.settings.autocast))
            for node in self.graph.calls
            if _torch.is_op_or_packet(node.func) and not str(node.func).startswith("aten.")
        ]

    def for_followers(self) -> tuple[Any, ...]:
        return _on_follower, self.graph, self.name, self.fingerprint

    def with_state(self, inputs: Sequence[Any], state: Weights) -> list[Any]:
        """Replay with other weights for once: a follower's copies, or stand-ins that collect gradients."""
        own, self.state = self.state, state
        self.lowered.bind(state)
        try:
            return self(inputs)
        finally:
            self.state = own
            self.lowered.bind(own or repeat(None))

    def _as_cuda_graph(self, run: "Run", cuda_graph: cuda_graphs.CudaGraph) -> tuple[list[Any], list[int]]:
        if self.graph.is_shared:
            run.vote()
            run.count_votes()
        run.is_committed = True  # so that a failed capture is an error, and not a quiet return to the Python
        return cuda_graph(run.inputs, self.state)


def _on_follower(graph: Graph, name: str, fingerprint: int) -> Replayer:
    replayer = Replayer(graph, (), name)
    replayer.fingerprint = fingerprint  # The graph now names this rank's devices and ops.
    return replayer


def _without_vote(function: cuda_graphs.Function, *inputs: Tensor) -> tuple[list[Any], list[int]]:
    run = Run(None, inputs)
    with run.contexts:
        return function(run, *inputs)


def generators_of(graph: Graph) -> list[torch.Generator]:
    """Those that the graph may draw from. An op of unknown shapes may also draw without saying so."""
    if not any(node.draws or node.has_data_shape for node in graph.nodes):
        return []
    if all(value is None or value.device_type != "cuda" for value in graph.values):
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[world.local_device("cuda").index]]


class Run:
    """One replay. The lowered function calls these methods."""

    def __init__(self, replayer: Replayer | None, inputs: Sequence[Any]) -> None:
        self.replayer, self.inputs = replayer, inputs
        self.contexts = ExitStack()
        self.is_voting = self.has_voted = self.is_committed = False
        self._is_unanimous: Callable[[], bool] | None = None

    def vote(self) -> None:
        replayer = self.replayer
        if replayer is None:
            return
        identities = [
            stamp_of(value) if isinstance(value, GlobalTensor) else 0 if isinstance(value, Tensor) else value
            for value in self.inputs
        ]
        self.is_voting = True
        self._is_unanimous = _cast(hash((replayer.fingerprint, *identities)) or 1)

    def count_votes(self) -> None:
        replayer, is_unanimous, self._is_unanimous = self.replayer, self._is_unanimous, None
        if replayer is None or is_unanimous is None:
            return
        if not is_unanimous():
            raise Outvoted
        self.is_voting, self.has_voted = False, True
        if world.is_led:
            return
        agreement.fold(replayer.fingerprint)
        plain = [self.inputs[position] for position in replayer.compared_inputs]
        for tensor in plain if are_compared(replayer.compared_state) else plain + replayer.compared_state:
            plain_tensors.compare_once(tensor)

    def switch(self, settings: Settings) -> None:
        self.contexts.close()
        now = dict(Settings.now().autocast)
        self.contexts.enter_context(torch.set_grad_enabled(settings.has_grad))
        for kind in sorted({*now, *dict(settings.autocast)}):
            dtype = dict(settings.autocast).get(kind)
            self.contexts.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))

    def engine(self, source: SourceLine, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with guards.with_torch_function(), source_lines.pinned(source):
            return func(*args, **kwargs)

    def split(self, tensor: Tensor, pattern: Pattern) -> GlobalTensor:
        return redistribute.borrowed(tensor, pattern.of_whole(tensor.shape).sharding)

    def plain(self, tensor: Tensor) -> Tensor:
        return redistribute.gathered(tensor) if isinstance(tensor, GlobalTensor) else tensor

    def compare_draw(self, drawn: Tensor, name: str) -> None:
        plain_tensors.compare_draw(drawn.detach(), name)

    @contextmanager
    def checking(self, asks: bool) -> Iterator[None]:
        """Around a call that may refuse one rank's values. The Python then runs, since it may catch that."""
        try:
            try:
                yield
            except Miss:
                raise
            except Exception as error:
                agreement.raise_everywhere(error)
            if asks:
                value_checks.make()
        except Exception as error:
            if self.is_committed or isinstance(error, GlobalModeError):
                raise
            raise Miss from None

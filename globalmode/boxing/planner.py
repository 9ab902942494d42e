"""Plans: the steps from one layout to another. They are pure, and the same on every rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from globalmode.boxing.geometry import volume
from globalmode.boxing.routing import Moves, Routing
from globalmode.errors import LayoutError
from globalmode.layouts import Layout


@dataclass(frozen=True)
class Step:
    """A collective, named after the one that it resembles, or work that each rank does alone."""

    name: str
    moves: Callable[[int], Moves] = field(compare=False, repr=False)
    """What a rank sends and builds."""

    def elements_sent(self, rank: int) -> int:
        return sum(volume(send.region) for send in self.moves(rank).sends)


@dataclass(frozen=True)
class Plan:
    """The first step reads the source pieces. A second one passes parts of the result among replicas."""

    source: Layout
    target: Layout
    steps: tuple[Step, ...]
    is_local: bool
    """Whether no rank sends anything."""

    def elements_sent(self, rank: int) -> int:
        return sum(step.elements_sent(rank) for step in self.steps)

    def __repr__(self) -> str:
        return f"Plan({', '.join(step.name for step in self.steps)})"

    def __str__(self) -> str:
        return f"{self.source} -> {self.target}: {', then '.join(step.name for step in self.steps)}"


@lru_cache(maxsize=256)
def plan(source: Layout, target: Layout) -> Plan:
    """The steps that turn the pieces of `source` into those of `target`.

    >>> from globalmode import Placement, sbp
    >>> ranks = Placement("cpu", [0, 1, 2, 3])
    >>> plan(Layout.of(ranks, [sbp.partial_sum], (8, 6)), Layout.whole(ranks, (8, 6)))
    Plan(reduce_scatter, all_gather)
    """
    if source.shape != target.shape:
        raise LayoutError(f"boxing keeps a tensor's shape, so it cannot turn {source} into {target}.")
    routing = Routing(source, target)
    steps = [Step(_first_name(routing), routing.first_step)]
    if routing.is_shared:
        steps.append(Step("all_gather", routing.second_step))
    return Plan(source, target, tuple(steps), routing.is_local)


def _first_name(routing: Routing) -> str:
    have, want = routing.source, routing.target
    if routing.is_local:
        return "pad" if want.terms > have.terms else "keep" if want.regions == have.regions else "slice"
    if routing.is_shared:
        return "reduce_scatter" if routing.addends > 1 else "scatter"
    if routing.addends > 1:
        return "all_reduce" if want.replicas > 1 else "reduce_scatter" if want.tiles > 1 else "reduce"
    if want.replicas > 1 and want.tiles < max(have.tiles, 2):
        return "all_gather" if have.tiles > 1 else "broadcast"
    if want.tiles > 1:
        return "all_to_all" if have.tiles > 1 else "scatter"
    return "gather" if have.tiles > 1 else "send"

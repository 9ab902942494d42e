"""Deciding how to run an op on operands with given specs. Each `Decision` is made once and cached."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch, arguments
from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, replaced, substituted
from globalmode.cache import Cache
from globalmode.comm import world
from globalmode.engine import alignment, half_sums, sharded_weights, value_checks
from globalmode.engine.placements import shared_placement
from globalmode.engine.propagation.decomposition_table import DECOMPOSITIONS
from globalmode.engine.propagation.results import ResultMeta, UnknownResults, infer
from globalmode.engine.propagation.strategies import Strategy, choose
from globalmode.layouts import Layout, Placement
from globalmode.rules import Rule, find_rule
from globalmode.tensor.cache_keys import describe_into
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.half_terms import HALVES, is_half_sum
from globalmode.tensor.metadata import is_direct, spec_of
from globalmode.tensor.sharding import Sharding, all_ranks
from globalmode.tensor.spec import TensorSpec, broadcast_spec, can_be_global, make_spec

DECISIONS: Cache[tuple[Any, ...], "Decision"] = Cache()


@dataclass(eq=False, slots=True)
class Decision:
    """How to run one op on operands of given specs. Without `targets`, it runs whole on every rank."""

    sources: Sequence[Sharding] = ()
    targets: Sequence[Sharding | None] | None = None  # None for an operand that is used as it is
    strategy: Strategy | None = None
    results: Any = None  # the result with a spec or an Operand in place of each tensor
    written: Sequence[int] = ()
    positions: Sequence[int] | None = None  # of the operands among the arguments, if none is in a list
    resized: Kwargs = field(default_factory=dict)
    is_idle: bool = False  # this rank has no part in the op
    is_free: bool = False  # no rank sends anything
    is_fallback: bool = False
    may_decompose: bool = False
    work: tuple[int, int, bool] | None = None
    has_dropout: bool = False  # the op would have a rule without it
    checks_values: bool = False  # see `value_checks`
    needs_alignment: bool = False
    reports_to: Placement | None = None  # its first rank tells the others the results' specs
    widens: bool = False  # the op runs in float32; see `half_sums`
    half_terms: Sequence[int] = ()  # the operands that are half-precision partial sums, and stay so
    gathers: Sequence[int] = ()  # the sharded weights to make whole, before the op is decided again

    @property
    def is_local(self) -> bool:
        """Whether the op's own kernel, called on pieces or on slices of whole operands, is all it takes."""
        return self.is_free and not self.widens and self.reports_to is None

    @property
    def knows_results(self) -> bool:
        """Whether the results' shapes were worked out without the operands' values."""
        return self.targets is not None and self.results is not FROM_PIECES


FROM_PIECES = object()
"""In place of `Decision.results`, for a user's op that has no fake implementation."""


def replicated_spec(meta: ResultMeta, placement: Placement) -> TensorSpec:
    sharding = Sharding(Layout.whole(placement.with_type(meta.device_type), meta.shape))
    return make_spec(sharding, meta.dtype, meta.stride)


@dataclass(frozen=True)
class Operand:
    """In `Decision.results`: the op returns this operand, which it has written to."""

    position: int


def decide(op: Op, args: Args, kwargs: Kwargs) -> tuple[Decision, list[Tensor]]:
    # Hashing an op runs Python. Its id stays its own, as the cache of `_takes_any_number` holds the op.
    key: list[Any] = [id(op), torch.get_default_dtype(), *kwargs]
    tensors: list[Tensor] = []
    any_number = _takes_any_number(op)
    describe_into(key, args, tensors, any_number)
    if kwargs:
        describe_into(key, kwargs.values(), tensors, any_number)
    frozen = tuple(key)
    decision = DECISIONS.get(frozen)
    if decision is None:
        with _torch.untraced():
            decision = DECISIONS.keep(frozen, _decide(op, args, kwargs, tensors))
    if decision.gathers:
        raise sharded_weights.NeedsWhole([tensors[position] for position in decision.gathers])
    return decision, tensors


@cache
def _takes_any_number(op: Op) -> bool:
    return torch.Tag.pointwise in op.tags or arguments.name_of(op) in ("fill", "fill_", "masked_fill_")


def _decide(op: Op, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Decision:
    placement = shared_placement(tensors)
    written = arguments.written(op, args, kwargs)
    are_broadcast = all(t.global_layout.is_broadcast for t in tensors if isinstance(t, GlobalTensor))
    are_direct = all(is_direct(t) for t in tensors if isinstance(t, GlobalTensor))
    is_everywhere = placement.same_ranks(all_ranks(placement.type))
    if not all(map(can_be_global, tensors)):
        return Decision(is_fallback=not are_broadcast)
    specs = [spec_of(t) if isinstance(t, GlobalTensor) else broadcast_spec(t, placement) for t in tensors]
    rule = _rule(op, args, kwargs, specs)
    undropped = _rule_without_dropout(op, args, kwargs, specs) if rule is None else None
    if gathers := sharded_weights.to_gather(rule or undropped, specs, written):
        return Decision(gathers=gathers)
    is_stored = any(spec.sharding.is_stored for spec in specs)
    specs = list(map(sharded_weights.as_split, specs))
    flops = next((found.flops for found in (rule, undropped) if found is not None), 0)
    gathering = Decision(
        written=written,
        is_free=are_broadcast and are_direct and is_everywhere,
        is_fallback=rule is None and not are_broadcast,
        may_decompose=op in DECOMPOSITIONS and not are_broadcast,
        work=(flops, flops, False) if flops else None,
        has_dropout=undropped is not None,
        checks_values=value_checks.is_needed(op, tensors),
    )
    if not all(isinstance(tensors[position], GlobalTensor) for position in written):
        gathering.is_fallback = False  # a plain tensor stays plain, so there is no other way to write to it
        return gathering
    if is_everywhere and (are_broadcast or rule is None):
        return gathering
    strategy = None if rule is None else choose(rule, specs, placement, written)
    if is_everywhere and strategy is not None and not any(strategy.options):
        return gathering
    try:
        results = _results(op, args, kwargs, specs, placement, strategy, written, is_stored)
    except UnknownResults:
        if op.namespace == "aten" or strategy is None or written or not is_everywhere:
            gathering.is_fallback = not are_broadcast
            return gathering
        results = FROM_PIECES

    wanted = [
        Sharding(Layout.whole(spec.layout.placement, spec.shape))
        if strategy is None
        else strategy.operand(i, spec)
        for i, spec in enumerate(specs)
    ]
    positions = [position for position, value in enumerate(args) if isinstance(value, Tensor)]
    is_indirect = [isinstance(t, GlobalTensor) and not is_direct(t) for t in tensors]
    sizes = {} if strategy is None else strategy.sizes(world.rank())
    is_free = are_direct and all(spec.sharding.is_free_to(target) for spec, target in zip(specs, wanted))
    targets = [
        t if t != spec.sharding or indirect else None for t, spec, indirect in zip(wanted, specs, is_indirect)
    ]
    half_terms = [i for i, spec in enumerate(specs) if is_half_sum(spec) and targets[i] is None]
    widens = (
        (bool(half_terms) or any(map(is_half_sum, _specs_in(results))))
        and half_sums.can_widen(op, placement.type, flops)
        and all(i in half_terms or specs[i].dtype not in HALVES for i in written)
    )
    return Decision(
        sources=[spec.sharding for spec in specs],
        targets=targets,
        strategy=strategy,
        results=results,
        positions=positions if len(positions) == len(tensors) else None,
        written=written,
        resized=rule.resize(sizes) if rule is not None and rule.resize is not None and sizes else {},
        is_idle=world.rank() not in placement or (0 in sizes.values() and results is not FROM_PIECES),
        is_free=is_free,
        is_fallback=gathering.is_fallback,
        may_decompose=gathering.may_decompose and not is_free,
        work=gathering.work if strategy is None else _work(strategy, sizes),
        has_dropout=gathering.has_dropout,
        checks_values=gathering.checks_values,
        needs_alignment=alignment.is_needed(op),
        reports_to=placement if strategy is None and not written else None,
        widens=widens,
        half_terms=half_terms if widens else (),
    )


def _specs_in(results: Any) -> list[TensorSpec]:
    return [value for value in _torch.tree_flatten(results)[0] if type(value) is TensorSpec]


def _rule(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[TensorSpec]) -> Rule | None:
    meta_args, meta_kwargs = substituted(args, kwargs, [spec.meta() for spec in specs])
    try:
        rule = find_rule(op, *arguments.with_defaults(op, meta_args, meta_kwargs))
        return None if rule is None else rule.bind([spec.shape for spec in specs])
    except Exception:
        if op.namespace != "aten":
            raise
        return None  # the arguments are wrong, and running the op whole gives torch's own error


def _rule_without_dropout(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[TensorSpec]) -> Rule | None:
    if op.namespace != "aten" or all(a.name != "dropout_p" for a in _torch.schema(op).arguments):
        return None
    return _rule(op, *arguments.overridden(op, args, kwargs, {"dropout_p": 0.0}), specs)


def _results(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    specs: Sequence[TensorSpec],
    placement: Placement,
    strategy: Strategy | None,
    written: Sequence[int],
    is_stored: bool,
) -> Any:
    returns = _torch.schema(op).returns
    if not returns and written:
        return None
    if len(returns) == 1 == len(written) and returns[0].alias_info is not None:
        return Operand(written[0])
    if any(result.alias_info is not None for result in returns):
        raise UnknownResults
    positions = itertools.count()

    def spec(meta: ResultMeta) -> TensorSpec:
        position = next(positions)
        if strategy is None:
            return replicated_spec(meta, placement)
        sharding = strategy.result(position, meta.shape, meta.device_type).stored(is_stored)
        return make_spec(sharding, meta.dtype, meta.stride, strategy.lopsided(position))

    return replaced(infer(op, args, kwargs, specs, strategy), spec, ResultMeta)


def _work(strategy: Strategy | None, sizes: dict[str, int]) -> tuple[int, int, bool] | None:
    if strategy is None or not strategy.rule.flops:
        return None
    totals = [sum(cut.extents) for cut in strategy.cuts.values()]
    own = strategy.rule.flops * math.prod(sizes.values()) // max(math.prod(totals), 1)
    is_split = any(max(cut.extents) < sum(cut.extents) for cut in strategy.cuts.values())
    return strategy.rule.flops, own if world.rank() in strategy.placement else 0, is_split

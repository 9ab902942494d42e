"""Picking, for any number of placement axes, the cheapest layouts that a rule allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from globalmode.engine import lopsided
from globalmode.errors import LayoutError
from globalmode.layouts import Layout, Placement, balanced
from globalmode.rules import UNSPLIT, Rule
from globalmode.sbp import Sbp, broadcast, partial_sum, split
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import TensorSpec

Option = str | frozenset[int] | None
"""What one axis does: split a factor, keep some operands partial, or broadcast everything."""


class Cut(NamedTuple):
    """Where a factor is cut."""

    extents: tuple[int, ...]
    cycles: int = 1
    lopsided: int = 0


@dataclass(frozen=True)
class Strategy:
    """One legal way to run an op: an option per axis, and the cut of each split factor."""

    rule: Rule
    placement: Placement
    options: tuple[Option, ...]
    cuts: dict[str, Cut]

    def operand(self, position: int, spec: TensorSpec) -> Sharding:
        dims = self.rule.inputs[position]
        partial = [isinstance(option, frozenset) and position in option for option in self.options]
        return self._sharding(dims, partial, spec.layout.shape, spec.layout.placement.type)

    def result(self, position: int, shape: Sequence[int], device_type: str) -> Sharding:
        for name, size in zip(self.rule.outputs[position], shape):
            if name in self.cuts and size != sum(self.cuts[name].extents):
                raise LayoutError(
                    f"{self.rule} does not fit a result of shape {list(shape)}. Correct the rule."
                )
        partial = [isinstance(option, frozenset) or option in self.rule.sums for option in self.options]
        return self._sharding(self.rule.outputs[position], partial, shape, device_type)

    def lopsided(self, position: int) -> int:
        dims = self.rule.outputs[position]
        return max((cut.lopsided for name, cut in self.cuts.items() if name in dims), default=0)

    def sizes(self, rank: int) -> dict[str, int]:
        """The length of the rank's slice of each split factor."""
        dims = tuple(self.cuts)
        shape = [sum(cut.extents) for cut in self.cuts.values()]
        layout = self._sharding(dims, [False] * len(self.options), shape, self.placement.type).layout
        return dict(zip(dims, layout.piece_shape(rank))) if rank in self.placement else dict.fromkeys(dims, 0)

    def _sharding(
        self, dims: Sequence[str], partial: list[bool], shape: Sequence[int], device_type: str
    ) -> Sharding:
        sbp: list[Sbp] = [
            split(dims.index(option))
            if isinstance(option, str) and option in dims
            else partial_sum
            if is_partial
            else broadcast
            for option, is_partial in zip(self.options, partial)
        ]
        cuts = {dims.index(name): cut for name, cut in self.cuts.items() if name in dims}
        extents = {dim: cut.extents for dim, cut in cuts.items()}
        layout = Layout.of(self.placement.with_type(device_type), sbp, shape, extents)
        return Sharding(layout, max((cut.cycles for cut in cuts.values()), default=1))


def choose(rule: Rule, specs: Sequence[TensorSpec], placement: Placement, written: Sequence[int]) -> Strategy:
    """The layouts in which to run an op. `rule` is bound to `specs`, and `written` are written in place."""
    specs = specs if written else lopsided.cut_along_batch(rule, specs)
    options = tuple(_option(rule, specs, axis, written) for axis in range(placement.ndim))
    factors = list(dict.fromkeys(option for option in options if isinstance(option, str)))
    cuts = {}
    for name in factors:
        axes = tuple(axis for axis, option in enumerate(options) if option == name)
        cuts[name] = _cut(rule, specs, name, axes, written, may_cycle=len(factors) == 1)
    return Strategy(rule, placement, options, cuts)


def _option(rule: Rule, specs: Sequence[TensorSpec], axis: int, written: Sequence[int]) -> Option:
    states = [spec.layout.sbp[axis] for spec in specs]
    own = [dims[state.dim] for dims, state in zip(rule.inputs, states) if state.dim is not None]
    partial = {position for position, state in enumerate(states) if state == partial_sum}
    if not own and not partial:
        return None
    if not own:
        for group in rule.linear:
            # The whole group must be partial already, unless the op writes to a partial sum. Then its
            # broadcast operands are made partial, so that the written one need not be summed.
            is_met = partial == group or (partial < group and bool(written) and partial.issuperset(written))
            if is_met and group.issuperset(written):
                return group
    factors = [name for name in own if name != UNSPLIT]
    if not factors and own and rule.batch is not None and _size(rule, specs, rule.batch) > 1:
        factors = [rule.batch]
    factors = [name for name in factors if all(name in rule.inputs[position] for position in written)]
    for position in written:
        dim = states[position].dim
        if dim is not None and rule.inputs[position][dim] in factors:
            return rule.inputs[position][dim]
        if states[position] == broadcast:
            return None
    if rule.batch in factors:
        return rule.batch
    # The result's first dimension is usually the batch, which later ops want split. Keep it so, even if
    # another factor is cheaper now, as long as that moves fewer bytes than the result has.
    lead = rule.outputs[0][0] if rule.outputs and rule.outputs[0] else UNSPLIT
    if lead in factors and _bytes_moved(rule, specs, states, lead) < _result_bytes(rule, specs):
        return lead
    return min(factors, key=lambda name: _bytes_moved(rule, specs, states, name), default=None)


def _size(rule: Rule, specs: Sequence[TensorSpec], name: str) -> int:
    return next((spec.shape[dims.index(name)] for dims, spec in zip(rule.inputs, specs) if name in dims), 0)


def _result_bytes(rule: Rule, specs: Sequence[TensorSpec]) -> int:
    """At least this much, going by the first result's factors."""
    sizes = [_size(rule, specs, name) for name in rule.outputs[0] if name != UNSPLIT]
    return math.prod(sizes) * max(spec.dtype.itemsize for spec in specs)


def _bytes_moved(rule: Rule, specs: Sequence[TensorSpec], states: Sequence[Sbp], name: str) -> int:
    """Roughly what splitting a factor costs: gathering counts double beside cutting anew."""
    total = 0
    for dims, spec, state in zip(rule.inputs, specs, states):
        if state != broadcast and (state.dim is None or dims[state.dim] != name):
            total += spec.nbytes * (1 if name in dims else 2)
    return total


def _cut(
    rule: Rule,
    specs: Sequence[TensorSpec],
    name: str,
    axes: tuple[int, ...],
    written: Sequence[int],
    may_cycle: bool,
) -> Cut:
    held: dict[int, Cut] = {}
    for position, (dims, spec) in enumerate(zip(rule.inputs, specs)):
        cycles = spec.sharding.cycles
        if name in dims and spec.layout.axes(dims.index(name)) == axes and (may_cycle or cycles == 1):
            held[position] = Cut(spec.layout.cuts[dims.index(name)], cycles, spec.lopsided)
    for position in written:
        if position in held:
            return held[position]
    parts = [specs[0].layout.placement.shape[axis] for axis in axes]
    settled = [
        position
        for position, cut in held.items()
        if not cut.lopsided or max(cut.extents) <= max(lopsided.evened(cut.extents, cut.lopsided, parts))
    ]
    if settled:
        return held[max(settled, key=lambda at: (math.prod(specs[at].shape), not held[at].lopsided))]
    if not held:
        return Cut(balanced(_size(rule, specs, name), *parts))
    cut = max(held.values(), key=lambda cut: cut.lopsided)
    even = lopsided.evened(cut.extents, cut.lopsided, parts)
    is_one_cut = all(other[:2] == cut[:2] for other in held.values())
    if is_one_cut and (name != rule.batch or not lopsided.pays(rule, specs, cut.extents, even)):
        return cut
    return Cut(even)

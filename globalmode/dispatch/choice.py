"""Picking, for any number of placement axes, the cheapest layouts that a rule allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from globalmode.layouts import Layout, Placement, balanced
from globalmode.rules import WHOLE, Rule
from globalmode.sbp import Sbp, broadcast, partial_sum, split
from globalmode.tensor.form import Form
from globalmode.tensor.sharding import Sharding

Option = str | frozenset[int] | None
"""What one axis does: split a factor, keep some operands partial, or broadcast everything."""


class Cut(NamedTuple):
    """Where a factor is cut."""

    extents: tuple[int, ...]
    cycles: int = 1
    lopsided: bool = False


@dataclass(frozen=True)
class Choice:
    """An option per axis, and the cut of each split factor."""

    rule: Rule
    placement: Placement
    options: tuple[Option, ...]
    cuts: dict[str, Cut]

    def operand(self, position: int, form: Form) -> Sharding:
        dims = self.rule.inputs[position]
        partial = [isinstance(option, frozenset) and position in option for option in self.options]
        return self._sharding(dims, partial, form.layout.shape, form.layout.placement.type)

    def result(self, position: int, shape: Sequence[int], device_type: str) -> Sharding:
        partial = [isinstance(option, frozenset) or option in self.rule.sums for option in self.options]
        return self._sharding(self.rule.outputs[position], partial, shape, device_type)

    def is_lopsided(self, position: int) -> bool:
        return any(cut.lopsided for name, cut in self.cuts.items() if name in self.rule.outputs[position])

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


def choose(rule: Rule, forms: Sequence[Form], placement: Placement, written: Sequence[int]) -> Choice:
    """The layouts in which to run an op. `rule` is bound to `forms`, and `written` are written in place."""
    options = tuple(_option(rule, forms, axis, written) for axis in range(placement.ndim))
    factors = list(dict.fromkeys(option for option in options if isinstance(option, str)))
    cuts = {}
    for name in factors:
        axes = tuple(axis for axis, option in enumerate(options) if option == name)
        cuts[name] = _cut(rule, forms, name, axes, written, may_cycle=len(factors) == 1)
    return Choice(rule, placement, options, cuts)


def _option(rule: Rule, forms: Sequence[Form], axis: int, written: Sequence[int]) -> Option:
    states = [form.layout.sbp[axis] for form in forms]
    own = [dims[state.dim] for dims, state in zip(rule.inputs, states) if state.dim is not None]
    partial = {position for position, state in enumerate(states) if state == partial_sum}
    if not own and not partial:
        return None
    if not own:
        for group in rule.linear:
            # A broadcast operand is made partial only to spare the written one a round trip.
            is_met = partial == group or (partial < group and bool(written) and partial.issuperset(written))
            if is_met and group.issuperset(written):
                return group
    factors = [name for name in own if name != WHOLE]
    if not factors and own and rule.batch is not None and _size(rule, forms, rule.batch) > 1:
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
    # Results lead with the batch. Losing it to spare a smaller operand a move would cost more later.
    lead = rule.outputs[0][0] if rule.outputs and rule.outputs[0] else WHOLE
    if lead in factors and _bytes_moved(rule, forms, states, lead) < _result_bytes(rule, forms):
        return lead
    return min(factors, key=lambda name: _bytes_moved(rule, forms, states, name), default=None)


def _size(rule: Rule, forms: Sequence[Form], name: str) -> int:
    return next((form.shape[dims.index(name)] for dims, form in zip(rule.inputs, forms) if name in dims), 0)


def _result_bytes(rule: Rule, forms: Sequence[Form]) -> int:
    """At least this much, going by the first result's factors."""
    sizes = [_size(rule, forms, name) for name in rule.outputs[0] if name != WHOLE]
    return math.prod(sizes) * max(form.dtype.itemsize for form in forms)


def _bytes_moved(rule: Rule, forms: Sequence[Form], states: Sequence[Sbp], name: str) -> int:
    """Roughly what splitting a factor costs: gathering counts double beside cutting anew."""
    total = 0
    for dims, form, state in zip(rule.inputs, forms, states):
        if state != broadcast and (state.dim is None or dims[state.dim] != name):
            total += form.nbytes * (1 if name in dims else 2)
    return total


def _cut(
    rule: Rule,
    forms: Sequence[Form],
    name: str,
    axes: tuple[int, ...],
    written: Sequence[int],
    may_cycle: bool,
) -> Cut:
    held: dict[int, Cut] = {}
    for position, (dims, form) in enumerate(zip(rule.inputs, forms)):
        cycles = form.sharding.cycles
        if name in dims and form.layout.axes(dims.index(name)) == axes and (may_cycle or cycles == 1):
            held[position] = Cut(form.layout.cuts[dims.index(name)], cycles, form.lopsided)
    for position in written:
        if position in held:
            return held[position]
    even = [position for position, cut in held.items() if not cut.lopsided]
    if even:
        return held[max(even, key=lambda position: math.prod(forms[position].shape))]
    if len(set(held.values())) == 1 and name != rule.batch:
        return next(iter(held.values()))
    placement = forms[0].layout.placement
    return Cut(balanced(_size(rule, forms, name), *(placement.shape[axis] for axis in axes)))

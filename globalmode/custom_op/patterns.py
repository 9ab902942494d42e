"""Turning what a user wrote for `rule=` into an entry of the rule table."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch

from globalmode._torch import Op, Schema, is_op, overloads, schema
from globalmode.custom_op.arguments import check_callable, naming
from globalmode.engine.commands import forget_decisions
from globalmode.errors import LayoutError
from globalmode.rules.rule import UNSPLIT, Dims, Rule
from globalmode.rules.table import RuleFunction, rule_for

RuleLike: TypeAlias = str | Rule | RuleFunction

GIVEN_RULES: set[Op] = set()
"""The ops whose rules came through here. A leader's followers do not have them from the start."""


def register_rule(op: Any, rule: RuleLike) -> None:
    """Say how an existing op may be split.

    `op` is an overload, a packet such as `torch.ops.mylib.myop`, a `torch.library.custom_op` or the name
    "mylib::myop". `rule` is a pattern, a `Rule`, or a function of the op's arguments that returns either,
    or None where the op must run whole.
    """
    if hasattr(op, "register_rule"):
        op.register_rule(rule)
        return
    targets = overloads(_named(op) if isinstance(op, str) else op)
    if not all(map(is_op, targets)):
        raise TypeError(
            f"register_rule() takes a registered op such as torch.ops.mylib.myop, not {op!r}. "
            "For a plain function, use @gm.op(rule=...)."
        )
    for target in targets:  # all or none
        with naming(target.name()):
            rule = parsed(rule)
            check_counts(rule, target, (), target.name())
    for target in targets:
        install(target, parsed(rule), (), target.name())


def parsed(rule: RuleLike) -> Rule | RuleFunction:
    """The rule with its pattern read, and checked as far as that can be done without the op."""
    if isinstance(rule, str):
        rule = Rule(rule)
    if isinstance(rule, Rule):
        _check(rule)
    elif not callable(rule):
        raise TypeError(f"a rule is a pattern like 'n _ -> n _', a gm.Rule or a function, not {rule!r}.")
    return rule


def install(
    op: Op, rule: RuleLike, host_inputs: Collection[str], label: str, *, is_new: bool = False
) -> None:
    """Enter a parsed rule into the table. A new op cannot have run under another rule."""
    check_counts(rule, op, host_inputs, label)
    signature = schema(op)
    names = [argument.name for argument in signature.arguments]
    GIVEN_RULES.add(op)
    if not is_new:
        forget_decisions()

    @rule_for(op)
    def find(*args: Any, **kwargs: Any) -> Rule | None:
        try:
            found = rule(*args, **kwargs) if callable(rule) else rule
        except Exception as error:
            error.add_note(f"This was raised by the rule of {label}(), which gets meta tensors.")
            raise
        if found is None:
            return None
        if not isinstance(found, str | Rule):
            raise TypeError(f"the rule of {label}() returned {found!r}, not a pattern, Rule or None.")
        with naming(label):
            found = Rule(found) if isinstance(found, str) else found
            _check(found)
        values = dict(zip(names, args)) | kwargs
        slots = [
            (name, item)
            for name in _tensor_names(signature)
            for item in (values[name] if isinstance(values[name], list | tuple) else [values[name]])
        ]
        # A function has seen the call, so if its count fits the tensors given, it means those.
        if found is rule or len(found.inputs) != sum(item is not None for _, item in slots):
            found = _fitted(found, slots, host_inputs)
        return _safe(found, label, names, has_results=bool(signature.returns))


def _safe(rule: Rule, label: str, arguments: Collection[str], has_results: bool) -> Rule:
    """The rule with its op's name, and without the splits that could only give wrong values."""

    def is_unsplit(name: str) -> bool:
        lacking = [dims for dims in rule.outputs if name not in dims] if has_results else []
        if name in rule.sums or not lacking:
            return False
        # A forgotten `sums`: a result lacks the factor, and can only have come from inputs that have it.
        return len(lacking) == len(rule.outputs) or all(name in dims for dims in rule.inputs)

    def resize(sizes: Mapping[str, int]) -> Mapping[str, Any]:
        changes = rule.resize(sizes) if rule.resize else {}
        if not isinstance(changes, Mapping) or not all(name in arguments for name in changes):
            raise LayoutError(
                f"resize= in the rule of {label}() returned {changes!r}. Return a dict with some of the "
                f"keys {', '.join(arguments)}."
            )
        return changes

    unsplit = frozenset(filter(is_unsplit, {name for dims in rule.inputs for name in dims}))
    return rule.replace(op=label, unsplit=unsplit, resize=rule.resize and resize)


def _fitted(rule: Rule, slots: Sequence[tuple[str, Any]], host_inputs: Collection[str]) -> Rule:
    """The rule with one entry for each tensor that this call was given.

    A pattern may name optional inputs that are None this time, and may leave host inputs out.
    """
    given = [at for at, (_, item) in enumerate(slots) if item is not None]
    on_device = [at for at, (name, _) in enumerate(slots) if name not in host_inputs]
    for named in (list(range(len(slots))), on_device, given, [at for at in on_device if at in given]):
        if len(named) != len(rule.inputs):
            continue
        if named == given:
            return rule
        dims: dict[int, Dims] = dict(zip(named, rule.inputs))
        groups = [[given.index(named[i]) for i in group if named[i] in given] for group in rule.linear]
        inputs = [dims.get(at, (UNSPLIT,) * slots[at][1].ndim) for at in given]
        return rule.replace(inputs=tuple(inputs), linear=tuple(frozenset(g) for g in groups if g))
    return rule


def _check(rule: Rule) -> None:
    for dims in (*rule.inputs, *rule.outputs):
        if dims.count("...") > 1:
            raise LayoutError(f"'{' '.join(dims)}' in {rule} has '...' twice. Use it once per tensor.")
        for name in dims:
            if name != "..." and (not isinstance(name, str) or set(name) & set("()[]{}<>*.…;=")):
                raise LayoutError(
                    f"{name!r} in {rule} is not a dimension. Write names, _ or ..., with spaces between, and "
                    "commas between tensors."
                )
    factors = {name for dims in rule.inputs for name in dims} - {UNSPLIT}
    if "..." not in factors and any("..." in dims for dims in rule.outputs):
        raise LayoutError(f"a result of {rule} has '...', but no input has. Name its dimensions.")
    for name in (*rule.sums, *([] if rule.batch is None else [rule.batch])):
        if not isinstance(name, str) or name not in factors:
            raise LayoutError(f"sums= or batch= names {name!r}, which no input of {rule} has as a factor.")
    for position in {position for group in rule.linear for position in group}:
        if not isinstance(position, int) or not 0 <= position < len(rule.inputs):
            raise LayoutError(
                f"linear= names input {position!r}, but {rule} has {len(rule.inputs)} inputs, counted from 0."
            )
    if rule.resize is not None:
        check_callable("resize=", rule.resize, "sizes")
    if not isinstance(rule.flops, Real) or not rule.flops >= 0:
        raise LayoutError(f"flops={rule.flops!r} in {rule} is not a count of operations.")


def check_counts(rule: RuleLike, op: Op, host_inputs: Collection[str], label: str) -> None:
    """Raise unless a parsed pattern names as many tensors as the op takes and returns."""
    if not isinstance(rule, Rule):
        return
    signature = schema(op)
    types = {argument.name: str(argument.type) for argument in signature.arguments}
    names = _tensor_names(signature)
    least = sum(types[name] == "Tensor" and name not in host_inputs for name in names)
    has_list = any("List" in types[name] for name in names)
    if len(rule.inputs) < least or (len(rule.inputs) > len(names) and not has_list):
        raise LayoutError(
            f"{rule} names {len(rule.inputs)} tensor inputs, but {label}() takes {len(names)}: "
            f"{', '.join(names)}. Give the dimensions of each, with commas between."
        )
    results = [str(result.type) for result in signature.returns]
    if set(results) == {"Tensor"} and len(results) != len(rule.outputs):
        raise LayoutError(
            f"{rule} names {len(rule.outputs)} results, but {label}() returns {len(results)}. "
            "Give the dimensions of each, with commas between."
        )


def _tensor_names(signature: Schema) -> list[str]:
    return [argument.name for argument in signature.arguments if "Tensor" in str(argument.type)]


def _named(name: str) -> Any:
    namespace, _, short = name.partition("::")
    found = getattr(getattr(torch.ops, namespace), short, None) if short else None
    if found is None:
        raise ValueError(f"there is no op {name!r}. Write 'namespace::name', after importing its library.")
    return found

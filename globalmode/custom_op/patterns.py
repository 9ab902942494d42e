"""Turning what a user wrote for `rule=` into an entry of the rule table."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch

from globalmode._torch import Op, Schema, is_op, overloads, schema
from globalmode.dispatch import forget_decisions
from globalmode.errors import LayoutError
from globalmode.rules.rule import WHOLE, Dims, Rule
from globalmode.rules.table import RuleFunction, rule_for

RuleLike: TypeAlias = str | Rule | RuleFunction


def register_rule(op: Any, rule: RuleLike) -> None:
    """Say how an existing op may be split.

    `op` is an overload, a packet such as `torch.ops.mylib.myop`, a `torch.library.custom_op` or the name
    "mylib::myop". `rule` is a pattern, a `Rule`, or a function of the op's arguments that returns either,
    or None where the op must run whole.
    """
    rule = parsed(rule)
    if hasattr(op, "register_rule"):
        op.register_rule(rule)
        return
    targets = overloads(_named(op) if isinstance(op, str) else op)
    if not all(map(is_op, targets)):
        raise TypeError(
            f"register_rule() takes a registered op such as torch.ops.mylib.myop, not {op!r}. "
            "For a plain function, use @gm.op(rule=...)."
        )
    for target in targets:
        install(target, rule)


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
    op: Op, rule: Rule | RuleFunction, host_inputs: Collection[str] = (), *, is_new: bool = False
) -> None:
    """Enter the rule into the table. A new op cannot have run under another rule."""
    signature = schema(op)
    if isinstance(rule, Rule):
        _check_counts(rule, signature, host_inputs)
    names = [argument.name for argument in signature.arguments]
    if not is_new:
        forget_decisions()

    @rule_for(op)
    def find(*args: Any, **kwargs: Any) -> Rule | None:
        found = rule if isinstance(rule, Rule) else rule(*args, **kwargs)
        if found is None:
            return None
        if not isinstance(found, str | Rule):
            raise TypeError(f"the rule of {signature.name} returned {found!r}, not a pattern, Rule or None.")
        found = Rule(found) if isinstance(found, str) else found
        _check(found)
        values = dict(zip(names, args)) | kwargs
        slots = [
            (name, item)
            for name in _tensor_names(signature)
            for item in (values[name] if isinstance(values[name], list | tuple) else [values[name]])
        ]
        # A function has seen the call, so if its count fits the tensors given, it means those.
        if found is not rule and len(found.inputs) == sum(item is not None for _, item in slots):
            return found
        return _fitted(found, slots, host_inputs)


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
        return Rule(
            ([dims.get(at, (WHOLE,) * slots[at][1].ndim) for at in given], rule.outputs),
            sums=rule.sums,
            linear=filter(None, groups),
            resize=rule.resize,
            batch=rule.batch,
            flops=rule.flops,
        )
    return rule


def _check(rule: Rule) -> None:
    factors = {name for dims in rule.inputs for name in dims}
    for dims in (*rule.inputs, *rule.outputs):
        if dims.count("...") > 1:
            raise LayoutError(f"'{' '.join(dims)}' in {rule} has '...' twice. Use it once per tensor.")
        for name in dims:
            if name != "..." and ("..." in name or set(name) & set("()[]*")):
                raise LayoutError(f"{name!r} in {rule} is not a dimension. Write names with spaces between.")
    for name in sorted(rule.sums | ({rule.batch} if rule.batch else set())):
        if name not in factors:
            raise LayoutError(f"sums= or batch= names {name!r}, which no input of {rule} has.")
    for position in {position for group in rule.linear for position in group}:
        if not 0 <= position < len(rule.inputs):
            raise LayoutError(f"linear= names input {position}, but {rule} has {len(rule.inputs)} inputs.")


def _check_counts(rule: Rule, signature: Schema, host_inputs: Collection[str]) -> None:
    types = {argument.name: str(argument.type) for argument in signature.arguments}
    names = _tensor_names(signature)
    least = sum(types[name] == "Tensor" and name not in host_inputs for name in names)
    has_list = any("List" in types[name] for name in names)
    if len(rule.inputs) < least or (len(rule.inputs) > len(names) and not has_list):
        raise LayoutError(
            f"{rule} names {len(rule.inputs)} tensor inputs, but {signature.name} takes {len(names)}: "
            f"{', '.join(names)}. Give the dimensions of each, with commas between."
        )
    results = [str(result.type) for result in signature.returns]
    if set(results) == {"Tensor"} and len(results) != len(rule.outputs):
        raise LayoutError(
            f"{rule} names {len(rule.outputs)} results, but {signature.name} returns {len(results)}. "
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

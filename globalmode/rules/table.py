"""The one table of rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from globalmode._torch import Op, aten_overloads, overloads, schema
from globalmode.rules.factors import elementwise, tensors
from globalmode.rules.rule import Rule

RuleFunction = Callable[..., Rule | None]
F = TypeVar("F", bound=RuleFunction)

RULES: dict[Op, RuleFunction] = {}
"""The declared rules. Ops tagged pointwise need no entry, so ask `has_rule` or `find_rule`."""

ABSENT: list[str] = []
"""Names that were given a rule but that this version of torch does not have."""


def aten(names: str) -> list[Op]:
    """The ops that words such as "mm" (every overload) or "add.Tensor" name in this version of torch."""
    found = {name: aten_overloads(name) for name in names.split()}
    ABSENT.extend(name for name, ops in found.items() if not ops)
    return [op for ops in found.values() for op in ops]


def rule_for(*ops: Any) -> Callable[[F], F]:
    """Register a function that gives the rule of these overloads, packets, or aten ops named as for `aten`.

    It is called as the op was, with every argument that the schema does not make keyword-only passed
    by position, defaults filled in, and meta tensors of the whole shapes in place of tensors. It returns
    None where it has no rule to give.
    """

    def register(function: F) -> F:
        for op in ops:
            for overload in aten(op) if isinstance(op, str) else overloads(op):
                RULES[overload] = function
        return function

    return register


def declare(ops: Any, pattern: str, **options: Any) -> None:
    """Register a rule that is the same for all arguments."""
    rule = Rule(pattern, **options)
    rule_for(ops)(lambda *_, **__: rule)


def has_rule(op: Op) -> bool:
    """Whether `find_rule` may have a rule for the op."""
    return op in RULES or (
        torch.Tag.pointwise in op.tags
        and all(str(result.type) == "Tensor" for result in schema(op).returns)
        and not any(argument.is_out for argument in schema(op).arguments)
    )


def find_rule(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rule | None:
    """The op's rule for these arguments (as `rule_for` describes them), not yet bound to their shapes."""
    if op in RULES:
        return RULES[op](*args, **kwargs)
    if has_rule(op):
        return elementwise(len(tensors(*args, *kwargs.values())), results=len(schema(op).returns))
    return None

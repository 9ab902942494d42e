"""The one table of rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from globalmode._torch import Op, overloads
from globalmode.rules.rule import Rule

RuleFunction = Callable[..., Rule | None]
F = TypeVar("F", bound=RuleFunction)

RULES: dict[Op, RuleFunction] = {}


def rule_for(*ops: Any) -> Callable[[F], F]:
    """Register a function that gives the rule of these overloads, or of all overloads of a packet.

    It is called as the op was, with every argument that the schema does not make keyword-only passed
    by position, defaults filled in, and meta tensors of the whole shapes in place of tensors. It returns
    None where it has no rule to give.
    """

    def register(function: F) -> F:
        for op in ops:
            for overload in overloads(op):
                RULES[overload] = function
        return function

    return register


def find_rule(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rule | None:
    """The op's rule for these arguments (as `rule_for` describes them), not yet bound to their shapes."""
    function = RULES.get(op)
    return None if function is None else function(*args, **kwargs)

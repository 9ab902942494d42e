"""The tables of rules. A rule takes a node and its file's `Context`, and returns the node to put there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from globalmode_rewriter.survey import Survey

if TYPE_CHECKING:
    from globalmode_rewriter.context import Context

Rule: TypeAlias = Callable[[Any, "Context"], Any]
R = TypeVar("R", bound=Rule)


@dataclass
class Rules:
    by_function: dict[str, Rule] = field(default_factory=dict)
    by_method: dict[str, Rule] = field(default_factory=dict)
    by_node: dict[str, list[Rule]] = field(default_factory=dict)
    wrappers: dict[str, str] = field(default_factory=dict)
    """For functions that are also converted where they are passed around: the runtime's wrapper."""
    triggers: set[str] = field(default_factory=set)
    """The methods, and the names that the rules in `by_node` need."""

    def may_apply(self, survey: Survey) -> bool:
        return not (
            survey.names.isdisjoint(self.triggers)
            and survey.called.isdisjoint(self.by_function)
            and survey.mentioned.isdisjoint(self.wrappers)
        )


ALL = Rules()
UNDER_LEADER = Rules()
"""What code still needs if it runs only once."""


def _tables(under_leader: bool) -> list[Rules]:
    return [ALL, UNDER_LEADER] if under_leader else [ALL]


def rewrites(*names: str, passed_to: str | None = None, under_leader: bool = False) -> Callable[[R], R]:
    """Register a rule for calls of these functions, however they were imported.

    With `passed_to`, a function that is used as a value (`map(os.remove, paths)`) gets that wrapper.
    """

    def register(rule: R) -> R:
        for table in _tables(under_leader):
            table.by_function.update(dict.fromkeys(names, rule))
            if passed_to:
                table.wrappers.update(dict.fromkeys(names, passed_to))
        return rule

    return register


def rewrites_method(*lines: str) -> Callable[[R], R]:
    """Register a rule for calls of these methods, separated by spaces, on objects of unknown type."""
    names = " ".join(lines).split()

    def register(rule: R) -> R:
        ALL.by_method.update(dict.fromkeys(names, rule))
        ALL.triggers.update(names)
        return rule

    return register


def visits(kind: str, *, when: tuple[str, ...], under_leader: bool = False) -> Callable[[R], R]:
    """Register a rule for every node of a libcst class. It needs one of the names `when` in the file."""

    def register(rule: R) -> R:
        for table in _tables(under_leader):
            table.by_node.setdefault(kind, []).append(rule)
            table.triggers.update(when)
        return rule

    return register


def within(module: str, names: str) -> list[str]:
    """
    >>> within("os", "remove rmdir")
    ['os.remove', 'os.rmdir']
    """
    return [f"{module}.{name}" for name in names.split()]

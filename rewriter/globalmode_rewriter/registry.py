"""The table of rules. A rule takes a node and its file's `Context`, and returns the node to put there."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import libcst as cst

if TYPE_CHECKING:
    from globalmode_rewriter.context import Context

Rule: TypeAlias = Callable[[Any, "Context"], Any]
R = TypeVar("R", bound=Rule)

by_function: dict[str, Rule] = {}
by_method: dict[str, Rule] = {}
by_node: dict[type[cst.CSTNode], list[Rule]] = defaultdict(list)
wrappers: dict[str, str] = {}
"""For functions that are also converted where they are passed around: the runtime's wrapper."""
triggers: set[str] = set()
"""A file that holds none of these names has nothing for any rule."""


def rewrites(*names: str, passed_to: str | None = None) -> Callable[[R], R]:
    """Register a rule for calls of these functions, however they were imported.

    With `passed_to`, a function that is used as a value (`map(os.remove, paths)`) gets that wrapper.
    """

    def register(rule: R) -> R:
        for name in names:
            by_function[name] = rule
            triggers.add(name.rpartition(".")[2])
            if passed_to:
                wrappers[name] = passed_to
        return rule

    return register


def rewrites_method(*lines: str) -> Callable[[R], R]:
    """Register a rule for calls of these methods, separated by spaces, on objects of unknown type."""
    names = " ".join(lines).split()

    def register(rule: R) -> R:
        by_method.update(dict.fromkeys(names, rule))
        triggers.update(names)
        return rule

    return register


def visits(kind: type[cst.CSTNode], *, when: tuple[str, ...]) -> Callable[[R], R]:
    """Register a rule for every node of a kind. `when` lists names of which it needs one in the file."""

    def register(rule: R) -> R:
        by_node[kind].append(rule)
        triggers.update(when)
        return rule

    return register


def within(module: str, names: str) -> list[str]:
    """
    >>> within("os", "remove rmdir")
    ['os.remove', 'os.rmdir']
    """
    return [f"{module}.{name}" for name in names.split()]

"""The pass with libcst, which hands each node of a file to the rules."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import libcst as cst

from globalmode_rewriter import lines
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import Rule, Rules
from globalmode_rewriter.result import RewriteError
from globalmode_rewriter.scopes import ScopeProvider, top_level_statements
from globalmode_rewriter.survey import MAX_DEPTH, Survey, too_deep

# Nothing to convert lies below these, and they are most of a tree.
_LEAVES = (
    cst.Name,
    cst.BaseNumber,
    cst.SimpleString,
    cst.Annotation,
    cst.Import,
    cst.ImportFrom,
    cst.Comma,
    cst.Dot,
    cst.AssignEqual,
    cst.EmptyLine,
    cst.TrailingWhitespace,
    cst.BaseParenthesizableWhitespace,
)


def apply(rules: Rules, found: Survey, file: str) -> tuple[str, Context]:
    """The converted text, still without its header, and what the rules had to say."""
    try:
        with _deep_recursion():
            tree = _parse(found.text, file)
            wrapper = cst.MetadataWrapper(tree, unsafe_skip_copy=True)
            scopes = wrapper.resolve(ScopeProvider)
            context = Context(rules, found, file, wrapper, scopes, top_level_statements(tree))
            converted = tree.visit(_Rewriter(context))
            if not context.is_converted:
                return found.text, context
            return _restore_dropped_spaces(found, tree.code, converted.code), context
    except RecursionError:
        raise too_deep(file, 1) from None


def _parse(text: str, file: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        message = getattr(error, "message", str(error))
        named = re.search(r"line (\d+)", message)
        line = int(named[1]) if named else getattr(error, "raw_line", 1)
        raise RewriteError(file, line, f"libcst cannot read this: {message.splitlines()[0]}") from None


def _restore_dropped_spaces(found: Survey, printed: str, converted: str) -> str:
    """libcst prints a few forms without a blank that they had: `except E :`, a form feed, a last newline."""
    if printed == found.text:
        return converted
    old, plain, new = (io.StringIO(text, newline="").readlines() for text in (found.text, printed, converted))
    last = found.tree.body[-1].end_lineno or len(old)  # Only comments follow, and they never change.
    del new[len(new) - len(plain[last:]) :]
    for before, after in list(lines.unchanged(plain[:last], new)):
        new[after] = old[before]
    ending = old[last - 1][len(old[last - 1].rstrip("\r\n")) :]
    return "".join([*new[:-1], new[-1].rstrip("\r\n"), ending, *old[last:]])


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """libcst takes several frames for each level of nesting."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 12 * MAX_DEPTH)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class _Rewriter(cst.CSTTransformer):
    """Hands each node to the rules that asked for it, children first."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        known = [*context.rules.by_function, *context.rules.by_method]
        self._last_names = {name.rpartition(".")[2] for name in known}

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._context.path.append(node)
        return not _is_leaf(type(node))

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        context, node = self._context, updated_node
        rules = context.rules.by_node.get(type(original_node).__name__, [])
        if isinstance(original_node, cst.Call) and (rule := self._rule_for_call(original_node)):
            rules = [rule, *rules]
        if rules and not context.is_opted_out():
            for rule in rules:
                node = rule(node, context)
                if node is not updated_node:
                    break
        context.path.pop()
        return node

    def _rule_for_call(self, call: cst.Call) -> Rule | None:
        function, rules = call.func, self._context.rules
        if isinstance(function, cst.Attribute) and function.attr.value not in self._last_names:
            return None
        names = self._context.resolve(function)
        if known := names & rules.by_function.keys():
            return rules.by_function[min(known)]
        if not isinstance(function, cst.Attribute):
            return None
        # `json.dump`, `dataclasses.replace`: the standard library's own effects all have rules by name.
        if any(name.partition(".")[0] in sys.stdlib_module_names for name in names):
            return None
        return rules.by_method.get(function.attr.value)


@cache
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, _LEAVES)

"""Rewriting one file: bytes in, bytes out."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import libcst as cst

from globalmode_rewriter import header, lines, registry
from globalmode_rewriter import rules as rules  # Importing the rules registers them.
from globalmode_rewriter.context import Context
from globalmode_rewriter.result import Note, Result, RewriteError
from globalmode_rewriter.survey import MAX_DEPTH, Survey, survey, too_deep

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


def rewrite_source(source: bytes | str, file: str = "<source>", *, is_script: bool | None = None) -> Result:
    """Convert one file. Only text is added: every byte of `source` is still in the result.

    `file` is the name that notes give. `is_script` says whether to make the file enter global mode when
    it is run; by default that is read off the code. Raises `RewriteError` for a file that is not valid
    Python or is past a limit.

    >>> print(rewrite_source(b"import torch\\ndef keep(x): torch.save(x, 'x.pt')").source.decode())
    import globalmode.script as gms
    import torch
    def keep(x): gms.once(torch.save)(x, 'x.pt')
    """
    source = source.encode() if isinstance(source, str) else bytes(source)
    found = survey(source, file)
    result = _convert(source, found, file, is_script)
    return replace(result, imports_globalmode=found.alias is not None or "globalmode" in found.imports)


def _convert(source: bytes, found: Survey, file: str, is_script: bool | None) -> Result:
    if found.skips_file or "setuptools" in found.imports:
        return Result(source, left_alone=True)
    if line := found.imports.get("globalmode"):
        why = (
            "the file uses globalmode itself, so it is left as it is; save files with globalmode.script.once"
        )
        return Result(source, [Note(file, line, why)], left_alone=True)
    if is_script is None:
        is_script = header.looks_like_script(found, file)
    may_enter = is_script and header.ENTER not in found.names
    if found.names.isdisjoint(registry.triggers) and not (may_enter and header.may_reach_torch(found)):
        return Result(source)
    try:
        with _deep_recursion():
            return _rewrite(source, found, file, may_enter)
    except RecursionError:
        raise too_deep(file, 1) from None


def _rewrite(source: bytes, found: Survey, file: str, may_enter: bool) -> Result:
    tree = _parse(found.text, file)
    context = Context(tree, found, file)
    converted = tree.visit(_Rewriter(context))
    if context.refusals:
        return Result(source, [min(context.refusals)], left_alone=True, manages_ranks=True)
    notes = sorted(set(context.notes))
    enters = may_enter and (context.is_converted or header.may_reach_torch(found))
    if not (context.is_converted or enters):
        return Result(source, notes)
    text = header.add_header(converted, found, context.alias, enters=enters).code
    text = _restore_dropped_spaces(found, tree.code, text)
    return Result(text.encode(found.encoding), notes, changed=True, alias=context.alias)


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

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._context.path.append(node)
        return not _is_leaf(type(node))

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        context, node = self._context, updated_node
        rules = registry.by_node.get(type(original_node), [])
        if isinstance(original_node, cst.Call) and (rule := self._rule_for_call(original_node)):
            rules = [rule, *rules]
        if rules and not context.is_opted_out():
            for rule in rules:
                node = rule(node, context)
                if node is not updated_node:
                    break
        context.path.pop()
        return node

    def _rule_for_call(self, call: cst.Call) -> registry.Rule | None:
        function = call.func
        if isinstance(function, cst.Attribute) and function.attr.value not in registry.triggers:
            return None
        names = self._context.resolve(function)
        if known := names & registry.by_function.keys():
            return registry.by_function[min(known)]
        if not isinstance(function, cst.Attribute):
            return None
        # `json.dump`, `dataclasses.replace`: the standard library's own effects all have rules by name.
        if any(name.partition(".")[0] in sys.stdlib_module_names for name in names):
            return None
        return registry.by_method.get(function.attr.value)


@cache
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, _LEAVES)

"""Small questions about libcst nodes."""

from __future__ import annotations

from globalmode_rewriter import cst


def dotted(node: cst.CSTNode) -> str | None:
    """`a.b.c` as text, or None for any other kind of expression."""
    if isinstance(node, cst.Name):
        return node.value
    if isinstance(node, cst.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr.value}"
    return None


def argument(call: cst.Call, position: int | None, *keywords: str) -> cst.BaseExpression | None:
    """The argument at `position` or under one of `keywords`; else a starred one that may hold it."""
    for index, arg in enumerate(call.args):
        if arg.keyword.value in keywords if arg.keyword else index == position:
            return arg.value
    return next((arg.value for arg in call.args if arg.star), None)


def text_of(node: cst.CSTNode | None) -> str | None:
    """The value of a string literal."""
    if isinstance(node, cst.SimpleString) and isinstance(value := node.evaluated_value, str):
        return value
    return None


def may_write(mode: cst.BaseExpression | None) -> bool:
    """Whether a file mode may be one for writing. A missing one reads; `r:gz` is tarfile's way to read."""
    if mode is None:
        return False
    text = text_of(mode)
    return text is None or text.startswith(("w", "a", "x", "bw", "ba", "bx", "tw", "ta", "tx")) or "+" in text


def code_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)

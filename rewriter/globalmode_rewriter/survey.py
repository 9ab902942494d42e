"""A first look at a file with Python's own parser, which is many times faster than libcst.

It finds syntax errors, enforces the limits that keep libcst from overflowing its stack, and tells
whether the file is worth a full pass.
"""

import ast
import io
import re
import tokenize
import warnings
from dataclasses import dataclass, field
from typing import cast

from globalmode_rewriter.result import RewriteError

MAX_BYTES = 2 << 20
MAX_DEPTH = 400
RUNTIME = "globalmode.script"

_OPT_OUT = re.compile(r"#\s*globalmode:\s*(skip-file|skip)(?![\w-])")


@dataclass
class Survey:
    text: str
    encoding: str
    tree: ast.Module
    names: set[str] = field(default_factory=set)
    """Every identifier, attribute, keyword and imported name."""
    imports: dict[str, int] = field(default_factory=dict)
    """The first line that imports each top-level package; "." stands for relative imports."""
    star_imports: list[str] = field(default_factory=list)
    alias: str | None = None
    """The name under which an earlier rewrite imported the runtime."""
    skipped_lines: set[int] = field(default_factory=set)
    skips_file: bool = False


def survey(source: bytes, file: str) -> Survey:
    if len(source) > MAX_BYTES:
        raise RewriteError(file, 1, f"the file has {len(source):,} bytes, and the limit is {MAX_BYTES:,}")
    text, encoding = _decode(source, file)
    found = Survey(text, encoding, _parse(text, file))
    _collect_names(found, file)
    _compile(found.tree, file, 0)  # Some errors, such as a stray `nonlocal`, show only now.
    if _OPT_OUT.search(text):
        _collect_opt_outs(found)
    return found


def _decode(source: bytes, file: str) -> tuple[str, str]:
    try:
        encoding, _ = tokenize.detect_encoding(iter(source.splitlines(keepends=True)).__next__)
        return source.decode(encoding), encoding
    except (SyntaxError, LookupError) as error:
        raise RewriteError(file, 1, f"{error}; save the file as UTF-8") from None
    except UnicodeDecodeError as error:
        reason = f"not valid {error.encoding}; save the file as UTF-8, or add a coding line"
        raise RewriteError(file, source.count(b"\n", 0, error.start) + 1, reason) from None


def _parse(text: str, file: str) -> ast.Module:
    if "\0" in text:
        raise RewriteError(file, text.count("\n", 0, text.index("\0")) + 1, "the file holds a null byte")
    return cast(ast.Module, _compile(text, file, ast.PyCF_ONLY_AST))


def _compile(source: str | ast.Module, file: str, flags: int) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(source, "<source>", "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        raise RewriteError(file, error.lineno or 1, f"syntax error: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise too_deep(file, 1) from None


def too_deep(file: str, line: int) -> RewriteError:
    return RewriteError(file, line, f"the code nests deeper than the limit of {MAX_DEPTH} levels")


def _collect_names(found: Survey, file: str) -> None:
    stack: list[tuple[ast.AST, int, int]] = [(found.tree, 0, 1)]
    while stack:
        node, depth, line = stack.pop()
        line = getattr(node, "lineno", line)
        # libcst nests what Python's parser lists: `a and b and c`.
        depth += len(node.values) if isinstance(node, ast.BoolOp) else 1
        if depth > MAX_DEPTH:
            raise too_deep(file, line)
        if isinstance(node, ast.Import | ast.ImportFrom):
            _collect_import(found, node)
        if isinstance(node, ast.Constant):
            continue
        for _, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else (value,):
                if isinstance(child, str):
                    found.names.update(child.split("."))
                elif isinstance(child, ast.AST):
                    stack.append((child, depth, line))


def _collect_import(found: Survey, node: ast.Import | ast.ImportFrom) -> None:
    for name in node.names:
        if isinstance(node, ast.ImportFrom):
            module = "." if node.level else node.module or "."
        elif name.name == RUNTIME and name.asname and node in found.tree.body:
            found.alias = name.asname
            continue
        else:
            module = name.name
        if name.name == "*":
            found.star_imports.append(module)
        package = module.partition(".")[0] or "."
        found.imports[package] = min(node.lineno, found.imports.get(package, node.lineno))


def _collect_opt_outs(found: Survey) -> None:
    for token in tokenize.generate_tokens(io.StringIO(found.text, newline=None).readline):
        if token.type == tokenize.COMMENT and (match := _OPT_OUT.search(token.string)):
            found.skips_file |= match[1] == "skip-file"
            found.skipped_lines.add(token.start[0])

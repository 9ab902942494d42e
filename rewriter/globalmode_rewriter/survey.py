"""A first look at a file with Python's own parser, which is many times faster than libcst.

It finds syntax errors, enforces the limits that keep libcst from overflowing its stack, and tells
whether the file is worth a full pass.
"""

import ast
import io
import itertools
import re
import tokenize
import warnings
from dataclasses import dataclass, field
from typing import cast

from globalmode_rewriter.result import RewriteError

MAX_BYTES = 2 << 20
MAX_DEPTH = 400
RUNTIME = "globalmode.script"
LEAD = "lead"
ENTER = "enter_global_mode"
"""The entry call of scripts that every rank runs. It is recognised, and never added."""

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
    called: set[str] = field(default_factory=set)
    """The full name of every function that may be called, whatever the scopes: `torch.save` for `th.save`."""
    mentioned: set[str] = field(default_factory=set)
    """The same for every name, called or not."""
    alias: str = ""
    """The name under which the file imports the runtime, or else a free one."""
    imports_runtime: bool = False
    entry: str | None = None
    skipped_lines: set[int] = field(default_factory=set)
    skips_file: bool = False


def survey(source: bytes, file: str) -> Survey:
    if len(source) > MAX_BYTES:
        raise RewriteError(file, 1, f"the file has {len(source):,} bytes, and the limit is {MAX_BYTES:,}")
    text, encoding = _decode(source, file)
    found = Survey(text, encoding, parse(text, file))
    _collect_names(found, file)
    found.alias = found.alias or _unused_name(found)
    if f"{RUNTIME}.{LEAD}" in found.called:
        found.entry = LEAD
    elif ENTER in found.names:
        found.entry = ENTER
    _compile(found.tree, file, 0)  # Some errors, such as a stray `nonlocal`, show only now.
    if _OPT_OUT.search(text):
        _collect_opt_outs(found)
    return found


def is_main_test(node: ast.stmt) -> bool:
    match node:
        case ast.If(test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return True
        case ast.If(test=ast.Compare(ast.Constant("__main__"), [ast.Eq()], [ast.Name("__name__")])):
            return True
    return False


def is_entry(node: ast.stmt) -> bool:
    """Whether this is the block that imports the runtime and calls `lead`."""
    match node:
        case ast.If(body=[ast.Import([ast.alias(name, None)]), ast.Expr(ast.Call(function))]):
            return name == RUNTIME and _dotted(function) == f"{RUNTIME}.{LEAD}" and is_main_test(node)
    return False


def _decode(source: bytes, file: str) -> tuple[str, str]:
    try:
        encoding, _ = tokenize.detect_encoding(iter(source.splitlines(keepends=True)).__next__)
        return source.decode(encoding), encoding
    except (SyntaxError, LookupError) as error:
        raise RewriteError(file, 1, f"{error}; save the file as UTF-8") from None
    except UnicodeDecodeError as error:
        reason = f"not valid {error.encoding}; save the file as UTF-8, or add a coding line"
        raise RewriteError(file, source.count(b"\n", 0, error.start) + 1, reason) from None


def parse(text: str, file: str) -> ast.Module:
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
    entries = [node.body[0] for node in found.tree.body if isinstance(node, ast.If) and is_entry(node)]
    meanings: dict[str, set[str]] = {}
    called: set[str] = set()
    mentioned: set[str] = set()
    stack: list[tuple[ast.AST, int, int]] = [(found.tree, 0, 1)]
    while stack:
        node, depth, line = stack.pop()
        line = getattr(node, "lineno", line)
        # libcst nests what Python's parser lists: `a and b and c`.
        depth += len(node.values) if isinstance(node, ast.BoolOp) else 1
        if depth > MAX_DEPTH:
            raise too_deep(file, line)
        if isinstance(node, ast.Import | ast.ImportFrom):
            _collect_meanings(meanings, node)
            if node not in entries:
                _collect_import(found, node)
        elif isinstance(node, ast.Call):
            called.add(_dotted(node.func))
        elif isinstance(node, ast.Name | ast.Attribute):
            mentioned.add(_dotted(node))
        if isinstance(node, ast.Constant):
            continue
        for _, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else (value,):
                if isinstance(child, str):
                    found.names.update(child.split("."))
                elif isinstance(child, ast.AST):
                    stack.append((child, depth, line))

    def full_names(name: str) -> list[str]:
        first, dot, rest = name.partition(".")
        anywhere = [f"{module}.{name}" for module in ("builtins", *found.star_imports)]
        return [*anywhere, *(meaning + dot + rest for meaning in meanings.get(first, ()))]

    found.called = {each for name in called for each in full_names(name)}
    found.mentioned = {each for name in mentioned for each in full_names(name)}


def _dotted(node: ast.expr) -> str:
    """`a.b.c` as text; empty for any other kind of expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def _collect_meanings(meanings: dict[str, set[str]], node: ast.Import | ast.ImportFrom) -> None:
    for name in node.names:
        first = name.name.partition(".")[0]
        if isinstance(node, ast.ImportFrom):
            meaning = f"{'.' * node.level}{node.module}.{name.name}"
        else:
            meaning = name.name if name.asname else first
        meanings.setdefault(name.asname or first, set()).add(meaning)


def _collect_import(found: Survey, node: ast.Import | ast.ImportFrom) -> None:
    for name in node.names:
        if isinstance(node, ast.ImportFrom):
            module = "." if node.level else node.module or "."
        elif name.name == RUNTIME and name.asname and node in found.tree.body:
            found.alias, found.imports_runtime = name.asname, True
            continue
        else:
            module = name.name
        if name.name == "*":
            found.star_imports.append(module)
        package = module.partition(".")[0] or "."
        found.imports[package] = min(node.lineno, found.imports.get(package, node.lineno))


def _unused_name(found: Survey) -> str:
    # A star import may bring any name, but none that begins with an underscore.
    stem = "_gms" if found.star_imports else "gms"
    candidates = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in found.names)


def _collect_opt_outs(found: Survey) -> None:
    for token in tokenize.generate_tokens(io.StringIO(found.text, newline=None).readline):
        if token.type == tokenize.COMMENT and (match := _OPT_OUT.search(token.string)):
            found.skips_file |= match[1] == "skip-file"
            found.skipped_lines.add(token.start[0])

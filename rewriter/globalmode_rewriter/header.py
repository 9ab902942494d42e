"""The lines added at the top of a file: the runtime's import and, in a script, the entry call.

They go where isort and a formatter would put them, with the file's own line ends, indent and quotes.
"""

import ast
import io
import os
import re
import sys
from collections import Counter
from enum import IntEnum
from itertools import takewhile
from pathlib import Path

from globalmode_rewriter.survey import LEAD, RUNTIME, is_entry

_MUST_STAY_FIRST = re.compile(r"#!|#.*coding[:=]")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom


class _Section(IntEnum):
    STANDARD = 0
    THIRD_PARTY = 1
    OWN = 2


class Header:
    """A text to make one addition to. `tree` must fit the text as far as the end of its first imports."""

    def __init__(self, text: str, tree: ast.Module) -> None:
        self._lines = io.StringIO(text, newline="").readlines()
        self._tree, self._body = tree, tree.body
        self._newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"

    def with_entry(self) -> str:
        """It comes before the script's imports, which may print or draw. E402 allows an `if` there."""
        quote, indent = self._quote(), self._indent()
        entry = [f"if __name__ == {quote}__main__{quote}:", f"{indent}import {RUNTIME}", ""]
        entry.append(f"{indent}{RUNTIME}.{LEAD}()")
        index = self._count_leading()
        if self._shares_line(index):
            return self._within_line(index, self._newline.join(["", *entry, ""]))
        return self._paragraph(index, entry)

    def with_first_import(self, alias: str) -> str:
        line, index = f"import {RUNTIME} as {alias}", self._count_leading()
        if self._shares_line(index):
            return self._within_line(index, f"{line}; ")
        return self._at(self._end_before(index), [line])

    def with_sorted_import(self, alias: str, file: str) -> str:
        """It joins the imports that no code precedes, so it comes before its first use."""
        line, start = f"import {RUNTIME} as {alias}", self._count_leading()
        if self._shares_line(start):
            return self.with_first_import(alias)
        start += len(list(takewhile(_may_precede_imports, self._body[start:])))
        block: list[_Import] = []
        for index, node in enumerate(self._body[start:], start):
            if not isinstance(node, _Import) or self._shares_line(index + 1):
                break
            block.append(node)
        sections = [_section(node, file) for node in block]
        if _Section.THIRD_PARTY not in sections:
            standard = len(list(takewhile(lambda section: section == _Section.STANDARD, sections)))
            return self._paragraph(start + standard, [line])
        index = first = sections.index(_Section.THIRD_PARTY)
        while index < len(block) and sections[index] == _Section.THIRD_PARTY and _sorts_first(block[index]):
            index += 1
            if self._blanks_before(start + index) and not self._has_comment_above(start + index):
                break  # The project's settings begin another section here.
        return self._at(
            block[first].lineno - 1 if index == first else self._end_before(start + index), [line]
        )

    def _count_leading(self) -> int:
        """How many statements must stay first: the docstring, and `__future__` imports."""
        count = 0
        for index, node in enumerate(self._body):
            match node:
                case ast.Expr(value=ast.Constant(value=str())) if index == 0:
                    count = 1
                case ast.ImportFrom(module="__future__"):
                    count = index + 1
        return count

    def _shares_line(self, index: int) -> bool:
        """Whether a statement follows a semicolon."""
        return 0 < index < len(self._body) and self._body[index].col_offset > 0

    def _end_before(self, index: int) -> int:
        """How many lines the statements before `index` take; for the first, the file's opening comments."""
        if index:
            end = self._body[index - 1].end_lineno or 0
            while re.fullmatch(r"[^#]*\\\s*", self._lines[end - 1]):
                end += 1
            return end
        end = len(list(takewhile(lambda line: line.lstrip()[:1] in ("", "#"), self._lines)))
        if isinstance(self._body[0], _Definition):  # A comment that introduces a definition stays with it.
            while end and (line := self._lines[end - 1].strip()) and not _MUST_STAY_FIRST.match(line):
                end -= 1
        return end

    def _blanks_before(self, index: int) -> int:
        return len(list(takewhile(str.isspace, self._lines[self._end_before(index) :])))

    def _has_comment_above(self, index: int) -> bool:
        return self._lines[self._body[index].lineno - 2].startswith("#")

    def _paragraph(self, index: int, added: list[str]) -> str:
        """Put lines before a statement, with one blank line on each side, or two before a definition."""
        blanks, wanted = self._blanks_before(index), 2 if isinstance(self._body[index], _Definition) else 1
        spare = max(blanks - wanted, 0)
        above = [""] if index and not spare else []
        return self._at(self._end_before(index) + spare, [*above, *added, *[""] * (wanted - blanks)])

    def _at(self, row: int, added: list[str]) -> str:
        return "".join([*self._lines[:row], *(line + self._newline for line in added), *self._lines[row:]])

    def _within_line(self, index: int, added: str) -> str:
        row, column = self._body[index].lineno - 1, self._body[index].col_offset
        line = self._lines[row].encode()
        changed = line[:column].decode() + added + line[column:].decode()
        return "".join([*self._lines[:row], changed, *self._lines[row + 1 :]])

    def _indent(self) -> str:
        firsts = (inner for node in self._body for inner in getattr(node, "body", [])[:1])
        indents = (self._lines[node.lineno - 1][: node.col_offset] for node in firsts)
        return next(filter(str.isspace, indents), "    ")

    def _quote(self) -> str:
        lines = [line.encode() for line in self._lines]
        constants = (node for node in ast.walk(self._tree) if isinstance(node, ast.Constant))
        starts = (lines[node.lineno - 1][node.col_offset : node.col_offset + 3] for node in constants)
        counts = Counter(start[:1] for start in starts if start != b'"""')
        return "'" if counts[b"'"] > counts[b'"'] else '"'


def _may_precede_imports(node: ast.stmt) -> bool:
    match node:
        case ast.Assign(targets=[ast.Name(name)], value=value) if name.startswith("__") and name.endswith(
            "__"
        ):
            return node.col_offset == 0 and _is_literal(value)
    return is_entry(node)


def _is_literal(node: ast.expr) -> bool:
    return all(map(_is_literal, node.elts)) if isinstance(node, ast.List) else isinstance(node, ast.Constant)


def _sorts_first(node: _Import) -> bool:
    """isort puts each `import x` of a section before its `from x import y`."""
    return isinstance(node, ast.Import) and node.names[0].name.lower() < RUNTIME


def _section(node: _Import, file: str) -> _Section:
    if isinstance(node, ast.ImportFrom) and node.level:
        return _Section.OWN
    package = (node.names[0].name if isinstance(node, ast.Import) else node.module or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        return _Section.STANDARD
    return _Section.OWN if _is_own(package, file) else _Section.THIRD_PARTY


def _is_own(package: str, file: str) -> bool:
    """As ruff decides: it is the file's own package, or lies in the project's root or its `src`."""
    if not os.path.isfile(file):
        return False
    folders = Path(os.path.abspath(file)).parents
    packages = list(takewhile(lambda folder: os.path.exists(folder / "__init__.py"), folders))
    marks = ("pyproject.toml", "ruff.toml", ".ruff.toml", ".git")
    root = next((each for each in folders if any(os.path.exists(each / mark) for mark in marks)), Path())
    places = (root / folder / f"{package}{suffix}" for folder in ("", "src") for suffix in ("", ".py"))
    return (bool(packages) and packages[-1].name == package) or any(map(os.path.exists, places))

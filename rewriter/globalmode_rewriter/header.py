"""The lines added at the top of a file: the runtime's import and, in a script, entering global mode."""

import ast
import re
import sys
from pathlib import PurePath

import libcst as cst

from globalmode_rewriter.survey import RUNTIME, Survey

ENTER = "enter_global_mode"

# A program that imports nothing else cannot reach torch.
_WITHOUT_TORCH = {
    *sys.stdlib_module_names,
    *("click", "cv2", "matplotlib", "numpy", "pandas", "PIL", "pytest", "requests", "rich", "scipy"),
    *("seaborn", "sklearn", "tqdm", "typer", "yaml"),
}
_MUST_STAY_FIRST = re.compile(r"#!|#.*coding[:=]")


def looks_like_script(survey: Survey, file: str) -> bool:
    """Whether a file does work when it is run. A wrong yes is harmless: importing it enters no mode."""
    name = PurePath(file).name
    return name != "__init__.py" and (name == "__main__.py" or _does_work(survey.tree.body))


def may_reach_torch(survey: Survey) -> bool:
    return not survey.imports.keys() <= _WITHOUT_TORCH


def _does_work(statements: list[ast.stmt]) -> bool:
    for node in statements:
        match node:
            case ast.Expr(value=ast.Call()) | ast.For() | ast.While() | ast.With():
                return True
            case ast.If(test=ast.Compare(left=ast.Name("__name__"), comparators=[ast.Constant("__main__")])):
                return True
            case ast.Raise(exc=ast.Call(func=ast.Name("SystemExit"))):
                return True
            case ast.If() | ast.Try() if _does_work(node.body + node.orelse):
                return True
            case ast.Match() if any(_does_work(case.body) for case in node.cases):
                return True
    return False


def add_header(tree: cst.Module, survey: Survey, alias: str, *, enters: bool) -> cst.Module:
    """Add what is missing. The mode is entered before the script's imports, which may print or draw."""
    added = [] if survey.alias else [f"import {RUNTIME} as {alias}"]
    added += [f"{alias}.{ENTER}(__name__)"] if enters else []
    if not added:
        return tree
    lines = [cst.ensure_type(cst.parse_statement(text), cst.SimpleStatementLine) for text in added]
    body = list(tree.body)
    index, remaining = 0, _count_leading(survey)
    while remaining > 0:
        line = body[index]
        remaining -= len(line.body) if isinstance(line, cst.SimpleStatementLine) else 1
        if remaining < 0:  # Other code shares this line, after a semicolon.
            old = cst.ensure_type(line, cst.SimpleStatementLine).body
            new = [*old[:remaining], *(each.body[0] for each in lines), *old[remaining:]]
            body[index] = line.with_changes(body=new)
            return tree.with_changes(body=body)
        index += 1
    header = list(tree.header)
    if index == 0 and body and isinstance(body[0], cst.ClassDef | cst.FunctionDef):
        kept = len(header)  # A comment that introduces the definition stays with it.
        while kept and (comment := header[kept - 1].comment) and not _MUST_STAY_FIRST.match(comment.value):
            kept -= 1
        body[0] = body[0].with_changes(leading_lines=[*header[kept:], *body[0].leading_lines])
        del header[kept:]
    return tree.with_changes(header=header, body=[*body[:index], *lines, *body[index:]])


def _count_leading(survey: Survey) -> int:
    """How many statements must stay first: the docstring, `__future__` imports, the runtime's import."""
    count = 0
    for index, node in enumerate(survey.tree.body):
        match node:
            case ast.Expr(value=ast.Constant(value=str())) if index == 0:
                count = 1
            case ast.ImportFrom(module="__future__"):
                count = index + 1
            case ast.Import(names=names) if any(name.name == RUNTIME and name.asname for name in names):
                return index + 1
    return count

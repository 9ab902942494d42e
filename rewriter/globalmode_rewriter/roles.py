"""Telling a script from a module. A file may be both, as a library with a self-test is.

In doubt it is both: the entry call does nothing on import, and a module's wrappers do no harm in a script.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from globalmode_rewriter.survey import Survey, is_entry, is_main_test

# A program that imports nothing else cannot reach torch.
_WITHOUT_TORCH = {
    *sys.stdlib_module_names,
    *("click", "cv2", "matplotlib", "numpy", "pandas", "PIL", "pytest", "requests", "rich", "scipy"),
    *("seaborn", "sklearn", "tqdm", "typer", "yaml"),
}
# Calls that a library makes when it is imported.
_SETS_UP = re.compile(
    r"_*(set|register|add|enable|disable|require|check_min|warn).*|filterwarnings|simplefilter|basicConfig"
    r"|append|insert|extend|update|use|wrap|mkdir|makedirs|(manual_)?seed|load_dotenv|load_library"
)
# Code that reaches one of these reads a command line, or trains.
_OF_A_PROGRAM = {"main", "argv", "parse_args", "parse_known_args", "Fire", "click", "typer", "zero_grad"}
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Role:
    is_script: bool
    """It gets the entry call."""
    is_module: bool
    """It gets the wrappers for effects, and `@forward`."""
    may_be_imported: bool


MODULE = Role(is_script=False, is_module=True, may_be_imported=True)
SCRIPT = Role(is_script=True, is_module=False, may_be_imported=False)


def role_of(survey: Survey, file: str) -> Role:
    path = Path(file)
    if path.name == "__main__.py":
        return SCRIPT
    definitions = {node.name: node for node in survey.tree.body if isinstance(node, _Definition)}
    code = [node for node in survey.tree.body if not isinstance(node, _Definition) and not is_entry(node)]
    if path.name == "__init__.py" or not _does_work(code):
        return MODULE

    main = [line for node in code if isinstance(node, ast.If) and is_main_test(node) for line in node.body]
    reached = _reached(code, definitions)
    is_program = (
        not reached.isdisjoint(_OF_A_PROGRAM)
        or any(name in definitions and "test" not in name for name in _called_by(main))
        or "print" in _called_by(code)
    )
    in_library = "." in survey.imports or _is_in_library(path)
    if in_library and not (is_program or main):
        return MODULE

    if in_library and not main:
        is_module = bool(definitions)
    elif is_program:
        models = {name for name, node in definitions.items() if _has_forward(node)}
        is_module = bool(models if in_library else models - reached)
    else:
        unused = {name for name in definitions if not name.startswith("_")} - reached
        is_module = bool(definitions and (main or unused))
    return Role(is_script=True, is_module=is_module, may_be_imported=is_module or in_library)


def may_reach_torch(survey: Survey) -> bool:
    return not survey.imports.keys() <= _WITHOUT_TORCH


def _does_work(statements: list[ast.stmt]) -> bool:
    if any(not _SETS_UP.fullmatch(name) for name in _called_by(statements)):
        return True
    for node in statements:
        match node:
            case ast.For() | ast.While() | ast.With() | ast.Raise(exc=ast.Call(func=ast.Name("SystemExit"))):
                return True
            case ast.If() | ast.Try() if is_main_test(node) or _does_work(node.body + node.orelse):
                return True
            case ast.Match() if any(_does_work(case.body) for case in node.cases):
                return True
    return False


def _called_by(statements: list[ast.stmt]) -> Iterator[str]:
    """The function's last name, for each statement that is a call."""
    for node in statements:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield _last_name(node.value.func)


def _reached(code: list[ast.stmt], definitions: dict[str, _Definition]) -> set[str]:
    """The names that running `code` leads to. To put a class in a table is not to use it."""
    nodes = [node for statement in code for node in ast.walk(statement)]
    classes = {name for name, node in definitions.items() if isinstance(node, ast.ClassDef)}
    reached = _names(nodes) - classes | _names(node.func for node in nodes if isinstance(node, ast.Call))
    waiting = list(reached & definitions.keys())
    while waiting:
        found = _names(ast.walk(definitions[waiting.pop()])) - reached
        reached |= found
        waiting += found & definitions.keys()
    return reached


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return set(map(_last_name, nodes))


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Call(ast.Attribute(attr="adapt" | "once" | "maybe_once"), [function]):
            return _last_name(function)  # A file keeps its role once it is rewritten.
    return ""


def _has_forward(node: _Definition) -> bool:
    return any(isinstance(each, ast.FunctionDef) and each.name == "forward" for each in node.body)


def _is_in_library(path: Path) -> bool:
    """Whether the file lies in a package, or another file of its folder imports it."""
    name = os.fsencode(path.stem)
    with suppress(OSError):
        if path.is_file():
            others = [each for each in path.absolute().parent.glob("*.py") if each.name != path.name]
            return any(
                each.name == "__init__.py" or name in _imported_by(each, each.stat().st_mtime_ns)
                for each in filter(Path.is_file, others)
            )
    return False


@lru_cache(4096)
def _imported_by(path: Path, changed_at: int) -> set[bytes]:
    return set(_IMPORT.findall(path.read_bytes()))

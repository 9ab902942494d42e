"""From a function's code to its syntax tree, and back."""

import ast
import copy
import functools
import hashlib
import linecache
import re
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Site = tuple[int, int, int | None, int | None]
"""Where an expression starts and ends in its file."""
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


def site_of(node: ast.expr) -> Site:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


class Definition(NamedTuple):
    """A `def`, and the statements of its file that decide how it compiles. None of them may be changed."""

    code: CodeType
    node: ast.FunctionDef
    context: tuple[ast.stmt, ...]

    @property
    def parameters(self) -> list[str]:
        return [argument.arg for argument in (*self.node.args.posonlyargs, *self.node.args.args)]

    @property
    def body(self) -> list[ast.stmt]:
        return self.node.body[ast.get_docstring(self.node) is not None :]

    def fingerprint(self) -> str:
        """The same for two functions that differ only in comments, docstrings, annotations and layout."""
        arguments = copy.deepcopy(self.node.args)
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        text = "\n".join(map(ast.unparse, [arguments, *self.body]))
        text = re.sub(r"['\"\\]", "", text)  # Python's versions quote f-strings differently
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def compiled_with(self, body: list[ast.stmt], parameters: list[str] | None = None) -> CodeType:
        """The function's code with another body. It keeps its file, its lines and its free variables."""
        node = copy.copy(self.node)
        node.body = body
        if parameters is not None:
            node.args = ast.arguments([ast.arg(name) for name in parameters], [], None, [], [], None, [])
        context = copy.deepcopy([*self.context], {id(self.node): node})
        tree = ast.fix_missing_locations(ast.Module(context, []))
        wanted = self.code.co_qualname, self.code.co_firstlineno
        codes = _codes(tree, self.code.co_filename)
        return next(code for code in codes if (code.co_qualname, code.co_firstlineno) == wanted)


def by_code(find: Callable[[FunctionType], T]) -> Callable[[FunctionType], T]:
    """Cache by the identity of a function's code, which takes long to hash. A reload gives new code."""
    found: dict[int, tuple[CodeType, T]] = {}

    @functools.wraps(find)
    def cached(function: FunctionType) -> T:
        code = function.__code__
        if (entry := found.get(id(code))) is None:
            if len(found) >= 1024:
                found.clear()
            entry = found[id(code)] = code, find(function)  # holding the code keeps its id from being reused
        return entry[1]

    return cached


def definition_of(code: CodeType) -> Definition | None:
    """None unless the function's file can be read, and compiles to exactly this code."""
    return _definition(code, code.co_filename)  # code objects are equal whatever their files


@functools.lru_cache(maxsize=1024)
def _definition(code: CodeType, filename: str) -> Definition | None:
    tree, codes = _parsed("".join(linecache.getlines(filename)), filename)
    if code not in codes:
        return None
    for outermost in tree.body:
        if (outermost.end_lineno or 0) < code.co_firstlineno:
            continue
        for node in ast.walk(outermost):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min(part.lineno for part in (node, *node.decorator_list))  # type: ignore[attr-defined]
                if first == code.co_firstlineno:
                    others = [s for s in tree.body if s is outermost or not isinstance(s, _DEFINITIONS)]
                    return Definition(code, node, tuple(others))
    return None


@functools.lru_cache(maxsize=16)
def _parsed(text: str, filename: str) -> tuple[ast.Module, frozenset[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once, on import
            tree = ast.parse(text)
        return tree, frozenset(_codes(tree, filename))
    except SyntaxError:
        return ast.Module([], []), frozenset()


def _codes(tree: ast.Module, filename: str) -> Iterator[CodeType]:
    with warnings.catch_warnings(action="ignore"):
        pending = [compile(tree, filename, "exec", dont_inherit=True)]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]

"""Rewriting the user's own files in memory, as they are imported."""

import ast
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from globalmode_rewriter import Note, Result, RewriteError, rewrite_source

from globalmode.comm import world
from globalmode.script import project


def rewritten(source: bytes, file: str) -> Result:
    """A file that cannot be rewritten runs as it is, or fails as it would under `python`."""
    try:
        return rewrite_source(source, file, is_script=False)
    except RewriteError as error:
        return Result(source, [Note(file, error.line, f"{error.reason}, so the file is not converted")])


def compiled(source: bytes, result: Result, file: str) -> CodeType:
    """The code of `result`, at the lines and columns of `source`, which tracebacks and `inspect` read."""
    if result.alias is None:
        code = compile(source, file, "exec", dont_inherit=True)
    else:
        tree = ast.parse(result.source, file)
        with warnings.catch_warnings(action="ignore"):
            _relocate(tree, ast.parse(source, file), result.alias)
        code = compile(tree, file, "exec", dont_inherit=True)
    if world.rank() == 0 and not world.in_worker():
        for note in result.notes:
            print(f"globalmode: {note}", file=sys.stderr)
    return code


def _relocate(new_tree: ast.Module, old_tree: ast.Module, alias: str) -> None:
    """The rewriter only adds nodes, so the two trees can be walked side by side."""

    def is_ours(node: Any) -> bool:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(name))) | ast.Attribute(value=ast.Name(name)):
                return name == alias
            case ast.Import(names=[ast.alias(asname=name)]):
                return name == alias
        return False

    def place(node: ast.AST, like: ast.AST) -> None:
        for part in ast.walk(node):
            ast.copy_location(part, like)

    pairs: list[tuple[Any, Any]] = [(new_tree, old_tree)]
    while pairs:
        new, old = pairs.pop()
        ast.copy_location(new, old)
        if isinstance(new, ast.Call) and is_ours(new) and not is_ours(old):
            place(new.func, old)
            pairs.append((new.args[0], old))
            continue
        for name, value in ast.iter_fields(new):
            before = getattr(old, name)
            if isinstance(value, list) and len(value) > len(before):
                index = next(index for index, node in enumerate(value) if is_ours(node))
                place(value[index], before[min(index, len(before) - 1)] if before else old)
                value = value[:index] + value[index + 1 :]
            children = zip(value, before) if isinstance(value, list) else [(value, before)]
            pairs += [pair for pair in children if isinstance(pair[0], ast.AST)]


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """No bytecode is read or written, since plain `python` shares those files."""
        source = self.get_data(self.path)
        result = rewritten(source, self.path)
        if result.imports_globalmode and result.left_alone:
            result = Result(source)  # Its author needs no note.
        return compiled(source, result, self.path)


class ProjectFinder:
    """Asks the other finders, and takes over the loading of what belongs to the project."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if type(spec.loader) is SourceFileLoader and spec.origin and project.owns(spec.origin):
                    spec.loader = _Loader(name, spec.origin)
                return spec
        return None

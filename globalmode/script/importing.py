"""Rewriting the user's own files in memory, as they are imported."""

import ast
import hashlib
import importlib.util
import marshal
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import globalmode_rewriter
from globalmode_rewriter import Note, Result, RewriteError, rewrite_source
from globalmode_rewriter.survey import is_entry

from globalmode.comm import world
from globalmode.errors import GlobalModeError
from globalmode.script import project
from globalmode.source_files import SourceFile


def rewritten(source: bytes, file: str, *, effects: bool = True) -> Result:
    """A file that cannot be rewritten runs as it is, or fails as it would under `python`.

    A leader needs no `effects` converted, and no note on code that would deal with ranks if it saw any.
    """
    try:
        result = rewrite_source(source, file, is_script=False, effects=effects)
        return replace(result, notes=[]) if result.manages_ranks and not effects else result
    except RewriteError as error:
        return Result(source, [Note(file, error.line, f"{error.reason}, so the file is not converted")])


def compiled(source: bytes, result: Result, file: str) -> CodeType:
    """The code of `result`, at the lines and columns of `source`, which tracebacks and `inspect` read."""
    if result.alias is None:
        return compile(source, file, "exec", dont_inherit=True)
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(result.source, file)
    _relocate(tree, ast.parse(source, file), result.alias)
    return compile(tree, file, "exec", dont_inherit=True)


def show(notes: Sequence[object]) -> None:
    if world.rank() == 0 and not world.in_worker():
        for note in notes:
            print(f"globalmode: {note}", file=sys.stderr)


def _relocate(new_tree: ast.Module, old_tree: ast.Module, alias: str) -> None:
    """The rewriter only adds nodes, so the two trees can be walked side by side."""

    def is_ours(node: Any) -> bool:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(name))) | ast.Attribute(value=ast.Name(name)):
                return name == alias
            case ast.Import(names=[ast.alias(asname=name)]):
                return name == alias
        return is_entry(node)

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
                from_earlier = {ast.dump(node) for node in before if is_ours(node)}
                for added in [node for node in value if is_ours(node) and ast.dump(node) not in from_earlier]:
                    place(added, before[min(value.index(added), len(before) - 1)] if before else old)
                    value = [node for node in value if node is not added]
            children = zip(value, before) if isinstance(value, list) else [(value, before)]
            pairs += [pair for pair in children if isinstance(pair[0], ast.AST)]


class _Loader(SourceFileLoader):
    effects = True

    def get_code(self, fullname: str) -> CodeType:
        """Converted code is cached beside Python's own bytecode, under a name that `python` never reads."""
        source = self.get_data(self.path)
        kind = f"globalmode{'' if self.effects else 'led'}{sys.flags.optimize}"
        place = importlib.util.cache_from_source(self.path, optimization=kind)
        key = hashlib.sha256(_rewriter_digest() + os.fsencode(self.path) + source).digest()
        code: CodeType | None = None
        with suppress(OSError, EOFError, ValueError, TypeError):
            if (cached := self.get_data(place)).startswith(key):
                code, notes = marshal.loads(cached[len(key) :])
        if code is None:
            result = rewritten(source, self.path, effects=self.effects)
            # The author of a module that uses globalmode needs no note about that.
            notes = [] if result.imports_globalmode and result.left_alone else list(map(str, result.notes))
            code = compiled(source, result, self.path)
            if not sys.dont_write_bytecode:
                self.set_data(place, key + marshal.dumps((code, notes)))
        show(notes)
        return code


@cache
def _rewriter_digest() -> bytes:
    files = [*sorted(Path(globalmode_rewriter.__file__).parent.rglob("*.py")), Path(__file__)]
    return hashlib.sha256(importlib.util.MAGIC_NUMBER + b"".join(map(Path.read_bytes, files))).digest()


class ProjectFinder:
    """Asks the other finders, and takes over the loading of what belongs to the project."""

    def __init__(self, *, effects: bool = True, allows_globalmode: bool = True) -> None:
        self._effects, self._allows_globalmode = effects, allows_globalmode

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if type(spec.loader) is SourceFileLoader and spec.origin and project.owns(spec.origin):
                    spec.loader = loader = _Loader(name, spec.origin)
                    loader.effects = self._effects
                    if not self._allows_globalmode:
                        _refuse_globalmode(spec.origin)
                return spec
        return None


def _refuse_globalmode(file: str) -> None:
    """Code that uses globalmode by hand may count on every rank running it."""
    if b"globalmode" in Path(file).read_bytes() and SourceFile(file).imports_by_hand:
        raise GlobalModeError(
            f"{file} imports globalmode, which did not show before the script began to run under a leader. "
            "Pass --every-rank to run the script on every rank, or --leader to run it once all the same."
        )

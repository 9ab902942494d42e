"""What can be told of a script before it runs, and without importing torch."""

import ast
import importlib.util
import os
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

RUNTIME = "globalmode.script"


def first_on_path(target: str, is_module: bool) -> str:
    """The folder that `python target` or `python -m target` puts first on `sys.path`."""
    if is_module:
        return os.getcwd()
    return os.path.abspath(target) if os.path.isdir(target) else os.path.dirname(os.path.realpath(target))


def main_file(target: str, is_module: bool) -> str:
    """The file that runs as `__main__`, found without importing the packages above it."""
    if not is_module:
        return os.path.abspath(os.path.join(target, "__main__.py") if os.path.isdir(target) else target)
    top, *rest = target.split(".")
    spec = (top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))) or None
    for part in rest:
        spec = _find_within(spec, part)
    is_package = spec is not None and spec.submodule_search_locations is not None
    if is_package:
        spec = _find_within(spec, "__main__")
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        why = f"{target!r} is a package with no __main__.py" if is_package else f"no module named {target!r}"
        raise SystemExit(f"globalmode: {why}, looking in {os.getcwd()} and the rest of sys.path.")
    return spec.origin


def _find_within(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    folders = None if package is None else package.submodule_search_locations
    return PathFinder.find_spec(name, list(folders)) if folders else None


class SourceFile:
    """A file's imports and calls. One that cannot be parsed has none, and will fail when it runs."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            with warnings.catch_warnings(action="ignore"):
                self._nodes = list(ast.walk(ast.parse(self.path.read_bytes())))
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            self._nodes = []

    def _imports(self) -> Iterator[tuple[int, str, str]]:
        """Each import's level, what it names, and the name that it binds to that."""
        for node in self._nodes:
            if isinstance(node, ast.Import):
                yield from ((0, name.name, name.asname or name.name) for name in node.names)
            elif isinstance(node, ast.ImportFrom):
                prefix = f"{node.module}." if node.module else ""
                yield from ((node.level, prefix + name.name, name.asname or name.name) for name in node.names)

    def _ours(self) -> list[tuple[str, str]]:
        imports = self._imports()
        return [(name, alias) for level, name, alias in imports if not level and _is_in(name, "globalmode")]

    @property
    def imports_globalmode(self) -> bool:
        return bool(self._ours())

    @property
    def imports_by_hand(self) -> bool:
        """Whether it imports more of globalmode than the rewriter's code does."""
        return not all(_is_in(name, RUNTIME) for name, _ in self._ours())

    def calls(self, function: str) -> bool:
        """Whether it calls a function of globalmode's, such as "globalmode.start", under any name."""
        spellings = {alias + function[len(name) :] for name, alias in self._ours() if _is_in(function, name)}
        calls = (node.func for node in self._nodes if isinstance(node, ast.Call)) if spellings else ()
        return any(isinstance(f, ast.Name | ast.Attribute) and ast.unparse(f) in spellings for f in calls)

    def with_its_modules(self, root: str) -> Iterator["SourceFile"]:
        """This file, and those under `root` that it imports, directly or not."""
        seen, waiting = {self.path}, [self]
        while waiting:
            yield (file := waiting.pop())
            for level, name, _ in file._imports():
                place = (*file.path.parents, Path(root))[min(level, len(file.path.parents)) - 1]
                for part in name.split("."):
                    place = place / part
                    found = {path for path in (place / "__init__.py", Path(f"{place}.py")) if path.is_file()}
                    waiting += map(SourceFile, found - seen)
                    seen |= found


def _is_in(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")

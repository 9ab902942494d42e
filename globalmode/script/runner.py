"""Running a script or a module as `python` would, converted in memory."""

import builtins
import importlib.util
import os
import sys
import types
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from globalmode_rewriter import Result

from globalmode.comm import startup
from globalmode.script import importing, one_rank, project, session


def run(target: str, args: list[str], *, is_module: bool) -> None:
    """Do what `python target args` or `python -m target args` does. Errors and `SystemExit` pass through."""
    session.is_launched = True
    sys.argv = ["-m" if is_module else target, *args]
    is_folder = not is_module and os.path.isdir(target)
    if is_module:
        first = os.getcwd()
    else:
        first = os.path.abspath(target) if is_folder else os.path.dirname(os.path.realpath(target))
    sys.path[: 0 if sys.flags.safe_path else 1] = [first]
    file = _find_module(target) if is_module else os.path.abspath(target)
    if is_folder:
        file = os.path.join(file, "__main__.py")
    project.set_main(file)

    source = Path(file).read_bytes()
    result = importing.rewritten(source, file)
    if result.imports_globalmode or not result.manages_ranks:
        startup.start()  # A script that deals out work by itself counts on other draws on each rank.
    is_as_it_is = result.left_alone or result.imports_globalmode
    if result.imports_globalmode or project.is_installed(file):
        result = Result(source)
    if not is_as_it_is:
        sys.meta_path.insert(0, importing.ProjectFinder())

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__annotations__={}, __builtins__=builtins, __cached__=None, __file__=file)
    main.__loader__ = SourceFileLoader("__main__", file)
    code = importing.compiled(source, result, file)
    importing.show(result.notes)
    with nullcontext() if is_as_it_is else session.script_mode():
        if is_module:
            spec = _import_parents(target)
            vars(main).update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
            sys.argv[0] = file
        try:
            exec(code, vars(main))
        finally:
            one_rank.has_ended = True


def _find_module(name: str) -> str:
    """The file that `python -m name` runs, found without importing the packages above it."""
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top) if top else None
    for part in rest:
        spec = _find_within(spec, part)
    is_package = spec is not None and spec.submodule_search_locations is not None
    if is_package:
        spec = _find_within(spec, "__main__")
    if spec is None or not spec.origin or not spec.origin.endswith(".py"):
        why = f"{name!r} is a package with no __main__.py" if is_package else f"no module named {name!r}"
        raise SystemExit(f"globalmode: {why}, looking in {os.getcwd()} and the rest of sys.path.")
    return spec.origin


def _find_within(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    folders = None if package is None else package.submodule_search_locations
    return PathFinder.find_spec(name, list(folders)) if folders else None


def _import_parents(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None:
        raise SystemExit(f"globalmode: no module named {name!r} is left once its package is imported.")
    return spec

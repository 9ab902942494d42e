"""Running a script or a module as `python` would, converted in memory."""

import builtins
import importlib.util
import sys
import types
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

from globalmode_rewriter import Result

from globalmode.comm import startup
from globalmode.mode import ambient
from globalmode.script import importing, one_rank, project, session
from globalmode.source_files import RUNTIME, SourceFile, first_on_path, main_file


def run(
    target: str, args: list[str], *, is_module: bool, is_led: bool = False, is_asked: bool = False
) -> None:
    """Do what `python target args` or `python -m target args` does. Errors and `SystemExit` pass through.

    `is_asked` says that a flag has chosen the way in which the script runs.
    """
    session.is_launched = True
    sys.argv = ["-m" if is_module else target, *args]
    sys.path[: 0 if sys.flags.safe_path else 1] = [first_on_path(target, is_module)]
    file = main_file(target, is_module)
    project.set_main(file)
    source = Path(file).read_bytes()
    result, mode = (_for_leader if is_led else _for_every_rank)(source, SourceFile(file), is_asked)

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__annotations__={}, __builtins__=builtins, __cached__=None, __file__=file)
    main.__loader__ = SourceFileLoader("__main__", file)
    code = importing.compiled(source, result, file)
    importing.show(result.notes)
    with mode:
        if is_module:
            spec = _import_parents(target)
            vars(main).update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
            sys.argv[0] = file
        try:
            exec(code, vars(main))
        finally:
            one_rank.has_ended = True


def _for_leader(
    source: bytes, script: SourceFile, is_asked: bool
) -> tuple[Result, AbstractContextManager[None]]:
    """A script that imports globalmode by hand says itself where global mode begins."""
    if script.imports_by_hand:
        return Result(source), nullcontext()
    files = script.with_its_modules(sys.path[0])
    is_chosen = is_asked or script.imports_globalmode or any(file.calls("globalmode.start") for file in files)
    sys.meta_path.insert(0, importing.ProjectFinder(effects=False, allows_globalmode=is_chosen))
    ambient.enable()
    if project.is_installed(str(script.path)):
        return Result(source), nullcontext()
    return importing.rewritten(source, str(script.path), effects=False), nullcontext()


def _for_every_rank(
    source: bytes, script: SourceFile, is_asked: bool
) -> tuple[Result, AbstractContextManager[None]]:
    result = importing.rewritten(source, str(script.path), effects=True)
    if result.imports_globalmode or not result.manages_ranks:
        startup.start()  # A script that deals out work by itself counts on other draws on each rank.
    # A script that was rewritten for a leader becomes one, unless the flag says otherwise.
    is_converted = not script.imports_globalmode or (is_asked and script.calls(f"{RUNTIME}.lead"))
    is_as_it_is = result.left_alone or not is_converted
    if not is_converted or project.is_installed(str(script.path)):
        result = Result(source)
    if is_as_it_is:
        return result, nullcontext()
    sys.meta_path.insert(0, importing.ProjectFinder(effects=True, allows_globalmode=True))
    return result, session.script_mode()


def _import_parents(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None:
        raise SystemExit(f"globalmode: no module named {name!r} is left once its package is imported.")
    return spec

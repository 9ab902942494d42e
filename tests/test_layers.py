"""Each layer imports only those below it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "errors _torch containers",
    "sbp",
    "layouts",
    "comm",
    "boxing",
    "rules",
    "tensor",
    "dispatch",
    "convert custom_op dtensor",
    "mode",
    "compiling",
    "script",
    "launch",
    "cli __main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", HEIGHT)
def test_imports_go_down(layer):
    home = ROOT / "globalmode" / layer
    for path in home.rglob("*.py") if home.is_dir() else [home.with_suffix(".py")]:
        used = {name.split(".")[1] for name in imports(path) if name.startswith("globalmode.")}
        assert [name for name in used if HEIGHT.get(name, 0) > HEIGHT[layer]] == [], path


def test_the_rewriter_needs_neither_torch_nor_globalmode():
    for path in (ROOT / "rewriter").rglob("*.py"):
        assert not {name.split(".")[0] for name in imports(path)} & {"torch", "globalmode"}, path

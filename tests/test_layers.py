"""What import-linter, which checks the imports, cannot see."""

import ast
import os
from pathlib import Path

from globalmode.compiling import frontend

ROOT = Path(__file__).parent.parent


def test_only_the_tensor_folder_looks_inside_a_tensor():
    sources = [*ROOT.glob("globalmode/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    users = {
        path.parent.relative_to(ROOT).as_posix()
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if "_shard" in (getattr(node, "attr", None), getattr(node, "value", None))
    }
    assert users == {"globalmode/tensor"}


def test_the_files_that_the_compiler_is_told_to_skip_exist():
    assert [path for path in frontend._untraced_paths() if not os.path.exists(path)] == []

"""Making, moving and removing files and folders."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("os", "mkdir makedirs remove unlink rmdir removedirs rename renames replace"),
    *within("os", "symlink link truncate chmod"),
    *within("shutil", "copy copy2 copyfile copytree move rmtree make_archive unpack_archive"),
    *within("pathlib.Path", "mkdir unlink rmdir touch rename replace write_text write_bytes"),
    "tempfile.mkdtemp",
    passed_to="once",
)
@rewrites("tempfile.TemporaryDirectory")
def filesystem(call: cst.Call, module: Context) -> cst.Call:
    """The second rank to make a folder, or to remove a file, would fail."""
    return module.wrap(call, "once")

"""Command-line arguments that argparse opens for writing."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites
from globalmode_rewriter.syntax import argument, may_write


@rewrites("argparse.FileType")
def file_argument(call: cst.Call, module: Context) -> cst.Call:
    """The file is opened inside `parse_args`, where no rule reaches."""
    return module.wrap(call, "once") if may_write(argument(call, 0, "mode")) else call

"""Arrays that are mapped from a file for writing."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites
from globalmode_rewriter.syntax import argument, may_write


@rewrites("numpy.memmap", "numpy.lib.format.open_memmap")
def memmap(call: cst.Call, module: Context) -> cst.Call:
    """Unlike `open`, these write when they are given no mode."""
    mode = argument(call, 2 if "numpy.memmap" in module.called() else 1, "mode")
    return module.wrap(call, "once") if mode is None or may_write(mode) else call

"""Functions that record a model's graph."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(*within("torch", "jit.trace jit.trace_module export.export"), under_leader=True)
def tracer(call: cst.Call, module: Context) -> cst.Call:
    """The graph must be that of one process, with no split in it."""
    return module.wrap(call, "adapt")

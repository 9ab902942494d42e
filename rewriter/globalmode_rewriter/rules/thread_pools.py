"""Pools of threads in a `with` statement."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites


@rewrites("concurrent.futures.ThreadPoolExecutor")
def thread_pool(call: cst.Call, module: Context) -> cst.Call:
    """What its threads write is left to the first rank, so the others wait for it where the block ends."""
    return module.wrap(call, "once") if isinstance(module.path[-2], cst.WithItem) else call

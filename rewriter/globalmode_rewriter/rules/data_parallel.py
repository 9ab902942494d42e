"""`nn.DataParallel`."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("torch.nn", "DataParallel parallel.DataParallel parallel.data_parallel.DataParallel"),
    under_leader=True,
)
def data_parallel(call: cst.Call, module: Context) -> cst.Call:
    """The ranks split the batch already. The wrapper stays, for `.module` and the keys of checkpoints."""
    return module.wrap(call, "adapt")

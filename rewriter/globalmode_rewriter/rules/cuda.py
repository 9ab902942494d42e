"""The functions of `torch.cuda` that take a device or need a GPU."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("torch.cuda", "set_device current_device device synchronize Event Stream stream current_stream"),
    *within("torch.cuda", "reset_peak_memory_stats reset_max_memory_allocated get_device_name"),
    *within("torch.cuda", "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"),
    under_leader=True,
)
def cuda(call: cst.Call, module: Context) -> cst.Call:
    """They act on this rank's GPU, and have stand-ins under `--device cpu`."""
    return module.wrap(call, "adapt")

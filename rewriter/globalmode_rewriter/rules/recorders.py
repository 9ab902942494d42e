"""Objects that keep writing: event logs, videos, workbooks, databases."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("imageio", "get_writer v2.get_writer"),
    "cv2.VideoWriter",
    "matplotlib.backends.backend_pdf.PdfPages",
    "pandas.ExcelWriter",
    "shelve.open",
    "sqlite3.connect",
    "tensorboardX.SummaryWriter",
    "torch.utils.tensorboard.SummaryWriter",
    "torch.utils.tensorboard.writer.SummaryWriter",
    *within("wandb", "init log save finish"),
)
def recorder(call: cst.Call, module: Context) -> cst.Call:
    """The object lives on the first rank; every rank gets a handle, whose methods run once."""
    return module.wrap(call, "once")

"""Logging to files."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within
from globalmode_rewriter.syntax import argument


@rewrites(
    *within("logging", "basicConfig FileHandler config.dictConfig config.fileConfig"),
    *within("logging.handlers", "RotatingFileHandler TimedRotatingFileHandler WatchedFileHandler"),
)
def log_file(call: cst.Call, module: Context) -> cst.Call:
    """Otherwise each record is written once for each rank."""
    if "logging.basicConfig" in module.called() and argument(call, None, "filename") is None:
        return call
    return module.wrap(call, "once")

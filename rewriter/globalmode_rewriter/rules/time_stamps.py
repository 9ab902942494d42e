"""The clock, where it makes a name or a seed."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites
from globalmode_rewriter.syntax import dotted


@rewrites("time.time", "time.time_ns")
def time_stamp(call: cst.Call, module: Context) -> cst.Call:
    """`int(time.time())` is the same on all ranks most of the time. Timers stay each rank's own."""
    parent, outer = module.path[-2], module.path[-3]
    is_converted = (
        isinstance(parent, cst.Arg)
        and isinstance(outer, cst.Call)
        and dotted(outer.func) in ("int", "round", "str")
    )
    is_formatted = isinstance(parent, cst.FormattedStringExpression)
    return module.wrap(call, "once") if is_converted or is_formatted else call

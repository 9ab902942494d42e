"""Scripts that refuse to run without a GPU."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites
from globalmode_rewriter.syntax import dotted


@rewrites("torch.cuda.is_available", under_leader=True)
def cuda_required(call: cst.Call, module: Context) -> cst.Call:
    """Under `--device cpu` they should run. A script that merely chooses its device is told the truth."""
    parent, outer = module.path[-2], module.path[-3]
    is_negated = isinstance(parent, cst.UnaryOperation) and isinstance(parent.operator, cst.Not)
    is_required = isinstance(parent, cst.Assert) or (
        is_negated and isinstance(outer, cst.If) and _stops(outer.body)
    )
    return module.wrap(call, "adapt") if is_required else call


def _stops(block: cst.BaseSuite) -> bool:
    last = block.body[-1]
    if isinstance(last, cst.SimpleStatementLine):
        last = last.body[-1]
    if isinstance(last, cst.Expr) and isinstance(last.value, cst.Call):
        return dotted(last.value.func) in ("exit", "quit", "sys.exit")
    return isinstance(last, cst.Raise)

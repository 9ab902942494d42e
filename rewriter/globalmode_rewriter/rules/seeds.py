"""Random generators that take their seed from the system."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within
from globalmode_rewriter.syntax import argument


@rewrites(
    *within("numpy.random", "default_rng RandomState seed SeedSequence PCG64 PCG64DXSM MT19937 Philox SFC64"),
    *within("random", "Random seed"),
    *within("torch", "seed random.seed"),
)
def unseeded(call: cst.Call, module: Context) -> cst.Call:
    """Each rank would draw other numbers. A seed that is a variable may turn out to be None."""
    seed = argument(call, 0, "seed", "entropy", "a", "x")
    may_be_none = isinstance(seed, cst.Name | cst.Attribute | cst.Subscript | cst.IfExp | None)
    return module.wrap(call, "adapt") if may_be_none else call

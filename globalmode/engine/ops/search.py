"""`timesteps == t`, with which a sampler finds its place in a schedule."""

from typing import Any

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, operands
from globalmode.engine import op_log
from globalmode.engine.ops.by_rule import compute
from globalmode.tensor import lookups


def equal_to(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Comparing a small split vector with one value is a lookup, so reading the mask need not communicate."""
    vectors = [tensor for tensor in operands(args) if tensor.numel() != 1]
    if len(vectors) != 1 or vectors[0].ndim != 1 or not lookups.is_table(vectors[0]):
        return compute(op, args, kwargs)
    op_log.mark(op)  # Only some ranks may have a shortcut for the call, and that would skip the lookup.
    return lookups.look_up(vectors[0], op, args, lambda: compute(op, args, kwargs))

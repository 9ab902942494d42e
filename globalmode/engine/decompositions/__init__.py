"""Ops that can keep their operands split, but need more than a rule to do so.

A decomposition is tried when an op has a split or partial operand and its rule, if it has one, would move
data. It gets the op's arguments as rule functions do (by position, defaults filled in), but with the real
plain and global tensors, and runs below autograd. It computes the result with other ops on those tensors,
or from pieces, with the functions in `helpers`. It returns NotImplemented to leave the op
to its rule or to the fallback. What it decides must rest on whole values and whole-tensor metadata,
never on a rank's own piece.

Register one with `decomposition_table.decomposes`, and import its module here.
"""

from globalmode.engine.decompositions import (  # noqa: F401
    batch_norm,
    convolution,
    group_norm,
    indexing,
    losses,
    others,
    recurrent,
    reductions,
    spatial,
)
from globalmode.engine.propagation.decomposition_table import DECOMPOSITIONS as DECOMPOSITIONS

"""Layout rules, one module per family of ops. Importing this package fills the table."""

from globalmode.rules import (  # noqa: F401
    attention,
    convolution,
    indexing,
    linalg,
    losses,
    matmul,
    norms,
    pointwise,
    rearranging,
    recurrent,
    reductions,
    scatter,
    sorting,
    spatial,
)
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import RULES, find_rule, has_rule, rule_for

__all__ = ["RULES", "UNSPLIT", "Rule", "find_rule", "has_rule", "rule_for"]

"""Layout rules, one module per family of ops. Importing this package fills the table."""

from globalmode.rules.rule import WHOLE, Rule
from globalmode.rules.table import RULES, find_rule, rule_for

__all__ = ["RULES", "WHOLE", "Rule", "find_rule", "rule_for"]

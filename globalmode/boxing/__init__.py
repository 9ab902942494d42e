"""Turning the pieces of one layout into the pieces of another, with the fewest bytes."""

from globalmode.boxing.executor import box
from globalmode.boxing.planner import Plan, Step, plan
from globalmode.boxing.sums import PendingSum, start_sum

__all__ = ["PendingSum", "Plan", "Step", "box", "plan", "start_sum"]

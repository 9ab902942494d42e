"""Pure descriptions of where a tensor's pieces live. Nothing here imports torch or communicates."""

from globalmode.layouts.layout import Layout, Region, balanced, sbp_tuple
from globalmode.layouts.naming import naming
from globalmode.layouts.placement import Placement

__all__ = ["Layout", "Placement", "Region", "balanced", "naming", "sbp_tuple"]

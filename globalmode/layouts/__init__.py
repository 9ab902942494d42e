"""Pure descriptions of where a tensor's pieces live. Nothing here imports torch or communicates."""

from globalmode.layouts.layout import Box, Layout, balanced, sbp_tuple
from globalmode.layouts.placement import Placement

__all__ = ["Box", "Layout", "Placement", "balanced", "sbp_tuple"]

"""`global_mode`: source ops, devices and automatic splitting, on top of dispatch."""

from globalmode.mode.block import Block, current_global_mode
from globalmode.mode.context import global_mode

__all__ = ["Block", "current_global_mode", "global_mode"]

"""What rewritten code calls. Converted files are kept for years, so these six names never change."""

from globalmode.script.adapting import adapt
from globalmode.script.effects import maybe_once, once
from globalmode.script.modules import forward
from globalmode.script.session import enter_global_mode, lead

__all__ = ["adapt", "enter_global_mode", "forward", "lead", "maybe_once", "once"]

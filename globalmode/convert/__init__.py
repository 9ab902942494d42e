"""Making global tensors from plain ones, and back."""

from globalmode.convert.local_pieces import from_local, to_local
from globalmode.convert.whole_values import gather, to_global

__all__ = ["from_local", "gather", "to_global", "to_local"]

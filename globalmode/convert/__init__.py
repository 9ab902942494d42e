"""Making global tensors from plain ones, and back."""

from globalmode.convert.local_pieces import from_local, to_local
from globalmode.convert.sharded_weights import shard_weights
from globalmode.convert.whole_values import gather, to_global

__all__ = ["from_local", "gather", "shard_weights", "to_global", "to_local"]

"""What a global tensor is made of. Only this folder looks inside one.

A `GlobalTensor` has a `Shard`: its `TensorSpec`, which is equal on all ranks, and this rank's piece. A tensor
and its views share a `GlobalStorage`. Other code uses two sets of functions:

- `metadata` and `cache_keys` never communicate, and are for anyone.
- `pieces`, `wrapping`, `half_terms`, `lookups` and `resharding` handle values, and are for the engine alone.
"""

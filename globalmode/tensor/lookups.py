"""Values that are looked up in a small split tensor, such as `sigmas[steps]` or `timesteps == t`.

Each lookup gives a new tensor, which is read once. So a read of it counts as a read of the table, and once
the table has a kept copy, the lookup is repeated on that to give the result one too. No layout depends on it.
"""

from collections.abc import Callable
from typing import Any, TypeGuard
from weakref import ref

from torch import Tensor

from globalmode.arguments import Args, operands, substituted
from globalmode.tensor import kept_copies
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import base_spec_of, spec_of
from globalmode.tensor.pieces import whole_of
from globalmode.tensor.sharding import everywhere
from globalmode.tensor.storage import KeptCopy


def is_table(tensor: Tensor) -> TypeGuard[GlobalTensor]:
    """Whether the tensor is split, and small enough for a kept copy."""
    if not isinstance(tensor, GlobalTensor) or not tensor.global_layout.cuts:
        return False
    return kept_copies.is_small(base_spec_of(tensor))


def _record_of(tensor: Tensor) -> KeptCopy | None:
    return kept_copies.record_of(tensor._shard.shared_storage()) if is_table(tensor) else None


def _was_read(tensor: Tensor) -> bool:
    """Whether a read of the whole tensor would be served by a kept copy, or would make one."""
    kept = _record_of(tensor)
    return kept is not None and kept.was_read


def count_as_read(tensor: Tensor) -> bool:
    """Count a use for which the ranks must communicate. True if it recurs, so that a copy pays."""
    kept = _record_of(tensor)
    if kept is None:
        return False
    kept.count_for_table()
    is_read_again, kept.was_read = kept.was_read, True
    return is_read_again


def look_up(table: Tensor, op: Callable[..., Tensor], args: Args, on_pieces: Callable[[], Any]) -> Any:
    """The result of `on_pieces`, which is a new tensor with the value of `op(*args)`, or NotImplemented."""
    tensors = operands(args)
    has_copies = _was_read(table) and all(_is_on_every_rank(t) or _was_read(t) for t in tensors)
    result = on_pieces()
    kept = _record_of(result)
    if kept is not None and has_copies:
        whole = op(*substituted(args, {}, map(whole_of, tensors))[0])
        spec = spec_of(result)
        kept.whole = spec.with_sharding(everywhere(spec.device.type, spec.layout.shape)).conform(whole)
        kept.was_read = kept.is_agreed = True
    elif kept is not None and (of_table := _record_of(table)) is not None:
        kept.table = ref(of_table)
    return result


def _is_on_every_rank(tensor: Tensor) -> bool:
    if not isinstance(tensor, GlobalTensor):
        return True
    return tensor.global_layout.is_broadcast and tensor._shard.shared_storage().is_everywhere

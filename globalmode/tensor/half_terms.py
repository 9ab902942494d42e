"""The float32 terms that a half-precision partial sum keeps beside its rounded piece, for boxing to add."""

import torch
from torch import Tensor

from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.spec import TensorSpec, make_spec
from globalmode.tensor.wrapping import wrap

HALVES = (torch.float16, torch.bfloat16)


def is_half_sum(spec: TensorSpec) -> bool:
    return spec.dtype in HALVES and spec.layout.is_partial


def has_terms(tensor: Tensor) -> bool:
    """Whether this is a partial sum that has yet to be rounded. The answer is the same on all ranks."""
    storage = tensor._shard.storage if isinstance(tensor, GlobalTensor) else None
    return storage is not None and storage.unrounded is not None


def unrounded_terms(tensor: GlobalTensor) -> Tensor | None:
    """This rank's term in float32, if the op that made the tensor gave one."""
    return tensor._shard.unrounded()


def terms_of(tensor: GlobalTensor) -> Tensor:
    """The float32 terms of a half-precision partial sum. They are made now if there are none."""
    shard = tensor._shard
    storage = shard.shared_storage()
    piece = shard.read()
    if storage.unrounded is None:
        storage.unrounded = torch.empty_like(storage.piece, dtype=torch.float32).copy_(storage.piece)
    terms = shard.unrounded()
    return piece.float() if terms is None else terms


def write_back(tensor: GlobalTensor, terms: Tensor) -> None:
    """Round the result of `terms_of`, which an op has changed in place, into the piece."""
    shard = tensor._shard
    storage = shard.shared_storage()
    kept = storage.unrounded
    shard.read().copy_(terms)
    storage.written()
    storage.unrounded = kept


def wrap_rounded(result: Tensor | None, spec: TensorSpec) -> GlobalTensor:
    """A result that was computed in float32, or zeros on a rank that had no part in the op."""
    tensor = wrap(spec.empty().zero_() if result is None else spec.conform(result.to(spec.dtype)), spec)
    if is_half_sum(spec):
        storage, wide = tensor._shard.shared_storage(), make_spec(spec.sharding, torch.float32, spec.stride)
        storage.unrounded = wide.conform((storage.piece if result is None else result).float())
    return tensor

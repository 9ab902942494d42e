"""Noticing writes to a storage, by way of torch's copy-on-write tensors."""

from collections.abc import Callable
from operator import methodcaller

import torch
from torch import Tensor

is_armed: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether nothing has asked for a writable pointer to the tensor's storage since `arm`."""
address: Callable[[Tensor], int] = methodcaller(
    "const_data_ptr" if hasattr(Tensor, "const_data_ptr") else "data_ptr"
)
"""`data_ptr()` for whoever does not write to an armed storage, and so should not seem to."""


def arm(tensor: Tensor) -> bool:
    """Make the storage copy-on-write. Its one sharer is dropped at once, so a write copies nothing.

    This fails for memory that torch has not allocated itself: pinned, shared, mapped or NumPy's.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return is_armed(tensor)


def lazy_copy(tensor: Tensor) -> Tensor:
    """A copy that, where torch can, takes memory of its own only at a write."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return tensor.clone()


def is_sole_user(tensor: Tensor) -> bool:
    """Whether no tensor but this one and its base uses the storage. A NumPy alias holds one of its own."""
    users = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return users <= 2 + (tensor._base is not None)  # Python's storage object counts too.


def move_to_own_memory(tensor: Tensor) -> None:
    """Give the storage a copy of its bytes that torch has allocated, if this torch can."""
    storage = tensor.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())


def bytes_at(start: int, size: int) -> Tensor:
    """Host memory that somebody else owns. Handing it to gloo does not count as a write to theirs."""
    storage = torch._C._construct_storage_from_data_pointer(start, torch.device("cpu"), size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def count_tensors(tensor: torch.Tensor) -> int:
    """How many tensors use this one's storage, itself included."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1

"""Telling whether a plain tensor's memory has changed since the followers got it.

Version counters miss writes through `.data`, fused optimizers and BatchNorm. So a storage is made
copy-on-write, which any write through torch undoes. That assumes that nobody holds a pointer from before.
Memory for which somebody may (NumPy's, DLPack's, shared, pinned) is compared by checksum at each use
instead or, on an accelerator, always counts as changed. A raw `data_ptr()` that is kept cannot be seen.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import storages
from globalmode.comm.agreement.checksums import checksum
from globalmode.comm.link import as_bytes
from globalmode.dispatch import patches

_STAMP, _IS_LENT = "_globalmode_stamp", "_globalmode_lent"  # attributes of a storage
_serials = itertools.count()


class Stamp:
    """One state of a storage's bytes. It dies with the storage, or once that is found to have changed."""

    __slots__ = ("__weakref__", "checksum", "is_armed", "serial", "size", "version")

    def __init__(self, size: int, version: int) -> None:
        self.size, self.version, self.serial = size, version, next(_serials)
        self.is_armed = False
        self.checksum: int | None = None


def stamp_of(tensor: Tensor) -> Stamp | None:
    """The stamp that `new_stamp` gave the tensor's storage, unless that has changed since."""
    storage = tensor.untyped_storage()
    stamp: Stamp | None = getattr(storage, _STAMP, None)
    if stamp is None:
        return None
    # The version shows a write that another thread had begun before the storage was armed.
    if stamp.size == storage.nbytes() and (_torch.version(tensor) or 0) <= stamp.version:
        if stamp.is_armed and storages.is_armed(tensor):
            return stamp
        if stamp.checksum is not None and stamp.checksum == checksum(memory_of(tensor)):
            return stamp
    forget(tensor)
    return None


def new_stamp(tensor: Tensor) -> tuple[Stamp, Tensor]:
    """Begin to watch the storage. Also gives its bytes, which can be sent without that seeming a write."""
    storage = tensor.untyped_storage()
    has_aliases = hasattr(storage, _IS_LENT) or not (storage.resizable() or storages.is_sole_user(tensor))
    if tensor.is_cpu and not (has_aliases or storage.resizable()) and _is_in_checkpoint(storage.data_ptr()):
        storages.move_to_own_memory(tensor)
    stamp = Stamp(storage.nbytes(), _torch.version(tensor) or 0)
    address = storage.data_ptr() if tensor.is_cpu else 0
    stamp.is_armed = not has_aliases and storages.arm(tensor)
    if stamp.is_armed:
        memory = storages.bytes_at(address, stamp.size) if tensor.is_cpu else memory_of(tensor).clone()
    else:
        memory = memory_of(tensor)
        stamp.checksum = checksum(memory) if tensor.is_cpu else None
    setattr(storage, _STAMP, stamp)
    return stamp, memory


def forget(tensor: Tensor) -> None:
    if was_stamped(tensor):
        setattr(tensor.untyped_storage(), _STAMP, None)


def was_stamped(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _STAMP)


def memory_of(tensor: Tensor, start: int = 0, length: int | None = None) -> Tensor:
    """The bytes of the tensor's storage, or of `length` of its elements."""
    if length is None:
        length, rest = divmod(tensor.untyped_storage().nbytes(), tensor.itemsize)
        if rest:
            return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    flat = tensor.detach().as_strided((length,), (1,), start)
    return as_bytes(_torch.set_bits(flat, (False, False)))


def state_of(tensors: Sequence[Tensor]) -> list[Any] | None:
    """A quick look at many weights: equal for as long as none changes. None if they need a closer one."""
    if not all(map(storages.is_armed, tensors)):
        return None
    stamps = [getattr(storage, _STAMP, None) for storage in map(Tensor.untyped_storage, tensors)]
    serials = [stamp and stamp.serial for stamp in stamps]
    return [serials, list(map(Tensor.storage_offset, tensors)), _torch.versions(tensors)]


def _is_in_checkpoint(address: int) -> bool:
    """Whether this is a private mapping of a safetensors or `torch.save` file, as `from_pretrained` makes.

    Only the tensor leads to such memory, so it can move to where writes show. Otherwise every call of the
    model would have to checksum all of its weights.
    """
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            first, _, last = line[: line.index(b" ")].partition(b"-")
            if int(first, 16) <= address < int(last, 16):
                _, permissions, offset, _, inode, *_ = line.split()
                if not permissions.endswith(b"p") or inode == b"0" or int(offset, 16):
                    return False
                head = ctypes.string_at(int(first, 16), 10)
                return head.startswith(b"PK\3\4") or head[4:] == b'\0\0\0\0{"'
    return False


@functools.cache
def watch_exports() -> None:
    """DLPack and CuPy take a pointer and keep it. `numpy()` leaves its own mark: the storage cannot grow."""

    def marking(export: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(export)
        def marked(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = export(tensor, *args, **kwargs)
            _mark_lent(tensor)
            return result

        return marked

    interface = marking(vars(Tensor)["__cuda_array_interface__"].fget)
    Tensor.__cuda_array_interface__ = property(interface)  # type: ignore[assignment]
    Tensor.__dlpack__ = marking(Tensor.__dlpack__)  # type: ignore[method-assign]
    patches.on_dlpack.append(_mark_lent)


def _mark_lent(tensor: Tensor) -> None:
    with _torch.no_torch_function():
        setattr(torch.Tensor.untyped_storage(tensor), _IS_LENT, True)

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

# These are attributes of a storage.
_STAMP, _CHANGES, _IS_LENT = "_globalmode_stamp", "_globalmode_changes", "_globalmode_lent"
_serials = itertools.count()


class Stamp:
    """One state of a storage's bytes. It dies with the storage, or once that is found to have changed."""

    __slots__ = ("__weakref__", "address", "checksum", "is_armed", "recipe", "serial", "size", "version")

    def __init__(self, size: int, version: int) -> None:
        self.size, self.version, self.serial = size, version, next(_serials)
        self.address, self.is_armed = 0, False
        self.checksum: int | None = None
        self.recipe: Any = None
        """How the bytes were made from weights, and their dtype. See `derived`."""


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
        if stamp.checksum is not None and stamp.checksum == _watch(tensor, stamp, with_checksum=True):
            return stamp
    forget(tensor)
    return None


def new_stamp(tensor: Tensor) -> Stamp:
    """Begin to watch the storage."""
    storage = tensor.untyped_storage()
    is_foreign = tensor.is_cpu and not storage.resizable()
    if is_foreign and not _has_aliases(tensor) and _is_in_checkpoint(storage.data_ptr()):
        storages.move_to_own_memory(tensor)
    stamp, changes = Stamp(storage.nbytes(), _torch.version(tensor) or 0), getattr(storage, _CHANGES, 0)
    # A few kernels, as weight_norm's, take a writable pointer only to read. A checksum then saves sending
    # the weight again. One that is being trained gets it ever more seldom.
    is_worth_it = type(tensor) is torch.nn.Parameter and not changes & (changes - 1)
    stamp.checksum = _watch(tensor, stamp, with_checksum=is_worth_it)
    vars(storage).update({_STAMP: stamp, _CHANGES: changes + 1})
    return stamp


def _watch(tensor: Tensor, stamp: Stamp, *, with_checksum: bool) -> int | None:
    """Arm the storage if that can be trusted. Host memory that cannot be armed always gets its checksum."""
    stamp.address = tensor.untyped_storage().data_ptr() if tensor.is_cpu else 0
    stamp.is_armed = not _has_aliases(tensor) and storages.arm(tensor)
    is_wanted = tensor.is_cpu and (with_checksum or not stamp.is_armed)
    return checksum(bytes_to_send(tensor, stamp)) if is_wanted else None


def _has_aliases(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, _IS_LENT) or not (storage.resizable() or storages.is_sole_user(tensor))


def bytes_to_send(tensor: Tensor, stamp: Stamp) -> Tensor:
    """The storage's bytes, in a tensor that a backend can take a pointer to without that seeming a write."""
    if not stamp.is_armed:
        return memory_of(tensor)
    return storages.bytes_at(stamp.address, stamp.size) if tensor.is_cpu else memory_of(tensor).clone()


def forget(tensor: Tensor) -> None:
    vars(tensor.untyped_storage()).pop(_STAMP, None)


def was_stamped(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _CHANGES)


def memory_of(tensor: Tensor, start: int = 0, length: int | None = None) -> Tensor:
    """The bytes of the tensor's storage, or of `length` of its elements."""
    if length is None:
        length, rest = divmod(tensor.untyped_storage().nbytes(), tensor.itemsize)
        if rest:
            return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    flat = tensor.detach().as_strided((length,), (1,), start)
    return as_bytes(_torch.set_bits(flat, (False, False)))


def state_of(tensors: Sequence[Tensor], *, looks_closer: bool = True) -> list[Any]:
    """A quick look at many weights: equal for as long as none changes."""
    for tensor in itertools.filterfalse(storages.is_armed, tensors if looks_closer else ()):
        stamp_of(tensor)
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

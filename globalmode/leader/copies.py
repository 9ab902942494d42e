"""Followers' copies of the leader's plain tensors.

A weight's storage is copied once, and again when `freshness` finds it changed. Anything else is copied for
one command: all of it, or each follower's rows. A few bytes ride with the command; more go by boxing.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import storages
from globalmode.cache import Cache
from globalmode.comm import agreement, tracing, world
from globalmode.comm.agreement.checksums import checksum
from globalmode.errors import GlobalModeError, Unsendable
from globalmode.layouts import Layout, Placement
from globalmode.leader import derived, freshness
from globalmode.leader.handles import Handles
from globalmode.tensor import strides
from globalmode.tensor.plain_marks import has_memory
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, everywhere

_INLINE_BYTES = 32 << 10
_NOT_WORTH_KEEPING = 4 << 10  # bytes of host memory
_ALONE_BYTES = 1 << 20  # From this size on, a storage travels by itself.
_BUCKET_BYTES = 16 << 20


class View(NamedTuple):
    """A plain tensor within a copy. `offset` counts elements."""

    dtype: torch.dtype
    device_type: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    bits: tuple[bool, bool]
    requires_grad: bool
    is_weight: bool


class Bucket(NamedTuple):
    """Storages that travel together: each one's number, and its size in bytes."""

    device_type: str
    parts: list[tuple[int, int]]


class Rows(NamedTuple):
    """A tensor of which each follower gets only its piece, in memory whose rest is never read."""

    number: int
    view: View
    sharding: Sharding


class Outgoing:
    """The copies that one command needs. Use it with torch functions off."""

    def __init__(self, handles: Handles, share: Callable[..., None]) -> None:
        self._handles, self._share = handles, share
        self.inline: list[tuple[int, bytes]] = []
        self._bytes: list[tuple[int, Tensor]] = []
        self._rows: list[tuple[Rows, Tensor]] = []
        self._new: dict[freshness.Stamp, int] = {}
        self._once: list[int] = []
        self.kept: dict[int, Tensor] = {}
        """The copies that the followers had already, by number."""
        self.renews_weight = False

    def add(
        self, tensor: Tensor, *, keep: bool | None = None, rows: Sharding | None = None
    ) -> tuple[int | None, View]:
        """The number of a copy that will hold the tensor, and where. `keep` is None to go by its kind."""
        if not has_memory(tensor):
            raise Unsendable
        is_weight = derived.is_weight(tensor)
        view = View(
            tensor.dtype,
            tensor.device.type,
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            (tensor.is_conj(), tensor.is_neg()),
            tensor.requires_grad,
            is_weight,
        )
        if 0 in view.shape:
            return None, view
        if keep or (keep is None and (is_weight or is_worth_keeping(tensor))):
            return self._keep(tensor), view
        return self._copy_once(tensor, view._replace(offset=0), rows), view._replace(offset=0)

    def _keep(self, tensor: Tensor) -> int:
        stamp = freshness.stamp_of(tensor)
        if stamp is None:
            self.renews_weight |= tensor.requires_grad and freshness.was_stamped(tensor)
            stamp = freshness.new_stamp(tensor)
        elif stamp in self._new:
            return self._new[stamp]
        elif (number := self._handles.number_of(stamp)) is not None:
            self.kept[number] = tensor
            return number
        number = self._handles.new_number()
        if stamp.recipe is not None and self._derive(number, stamp.recipe[0]):
            return self._handles.add(stamp, number)
        self._new[stamp] = number
        return self._add_bytes(number, freshness.bytes_to_send(tensor, stamp))

    def _derive(self, number: int, recipe: derived.Recipe) -> bool:
        with suppress(Unsendable):
            if derived.is_unchanged(recipe):
                self._share(number, _derived_copy, recipe)
                return True
        return False

    def _copy_once(self, tensor: Tensor, view: View, rows: Sharding | None) -> int:
        self._once.append(number := self._handles.new_number())
        span = strides.span(view.shape, view.stride)
        is_small = tensor.is_cpu and span * tensor.itemsize <= _INLINE_BYTES
        if is_small or 0 in view.stride or (rows is None and span <= 2 * tensor.numel()):
            memory = freshness.memory_of(tensor, int(tensor.storage_offset()), span)
            # Sending it as it is would make the next look at a watched storage find a write.
            return self._add_bytes(number, memory.clone() if storages.is_armed(tensor) else memory)
        self._rows.append((Rows(number, view, rows or everywhere(view.device_type, view.shape)), tensor))
        return number

    def _add_bytes(self, number: int, memory: Tensor) -> int:
        if memory.is_cpu and len(memory) <= _INLINE_BYTES:
            self.inline.append((number, ctypes.string_at(memory.data_ptr(), len(memory))))
        else:
            self._bytes.append((number, memory))
        return number

    def parcels(self) -> Iterator[tuple[Bucket | Rows, Tensor]]:
        """What has to go by boxing, each with the leader's tensor for `deliver`."""
        waiting: dict[str, list[tuple[int, Tensor]]] = {}
        sizes: dict[str, int] = {}
        for number, memory in self._bytes:
            kind = memory.device.type
            if len(memory) >= _ALONE_BYTES:
                yield _bucket([(number, memory)])
                continue
            waiting.setdefault(kind, []).append((number, memory))
            sizes[kind] = sizes.get(kind, 0) + len(memory)
            if sizes[kind] >= _BUCKET_BYTES:
                sizes[kind] = 0
                yield _bucket(waiting.pop(kind))
        yield from map(_bucket, waiting.values())
        yield from self._rows

    def close(self, *, is_sent: bool) -> None:
        """Let the followers drop what was for one command, or all of it if the command never went out."""
        for number in self._once:
            self._handles.free(number)
        for stamp, number in self._new.items():
            self._handles.add(stamp, number) if is_sent else self._handles.free(number)
        if is_sent and self.inline:
            sent = sum(len(data) for _, data in self.inline) * (world.world_size() - 1)
            tracing.record_collective("broadcast", "small plain tensors, with a command", sent)


def is_worth_keeping(tensor: Tensor) -> bool:
    """Not so a slice of something much larger, such as a batch of a dataset, nor a few bytes on the host."""
    size = tensor.untyped_storage().nbytes()
    is_most = 2 * strides.span(tensor.shape, tensor.stride()) * tensor.itemsize >= size
    return is_most and (size > _NOT_WORTH_KEEPING or not tensor.is_cpu)


def _bucket(parts: Sequence[tuple[int, Tensor]]) -> tuple[Bucket, Tensor]:
    flat = parts[0][1] if len(parts) == 1 else torch.cat([memory for _, memory in parts])
    return Bucket(flat.device.type, [(number, len(memory)) for number, memory in parts]), flat


class Copy:
    """A follower's copy of some of the leader's memory."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self._tensors: Cache[View, Tensor] = Cache()

    def tensor(self, view: View) -> Tensor:
        """The same object each time, since autocast keeps its casts of a weight by that."""
        tensor = self._tensors.get(view)
        if tensor is None:
            with torch.inference_mode(False):
                whole = self.memory[: len(self.memory) // view.dtype.itemsize * view.dtype.itemsize]
                inner = whole.view(view.dtype).as_strided(view.shape, view.stride, view.offset)
                tensor = self._tensors.keep(view, _dressed(inner, view))
        return tensor


def empty(view: View) -> Tensor:
    device = world.local_device(view.device_type)
    with torch.inference_mode(False):
        return _dressed(torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device=device), view)


def _dressed(tensor: Tensor, view: View) -> Tensor:
    """Both matter without gradients too: `matmul` and `sbp.auto` choose their ways by them."""
    tensor = _torch.set_bits(tensor.detach(), view.bits)
    return (
        nn.Parameter(tensor, view.requires_grad)
        if view.is_weight
        else tensor.requires_grad_(view.requires_grad)
    )


def deliver(parcel: Bucket | Rows, tensor: Tensor | None = None) -> dict[int, Copy]:
    """A collective, to which the leader brings the tensor. The followers get their copies."""
    if isinstance(parcel, Rows):
        dtype, target = parcel.view.dtype, parcel.sharding
    else:
        dtype, target = torch.uint8, everywhere(parcel.device_type, (sum(n for _, n in parcel.parts),))
    kind = target.layout.placement.type
    with _torch.unseen(), torch.inference_mode(False), torch.no_grad():
        own = torch.empty(0, dtype=dtype, device=world.local_device(kind)) if tensor is None else tensor
        piece = reshard(
            own.detach(), Sharding(Layout.whole(Placement(kind, [0]), target.layout.shape)), target
        )
        if tensor is not None:
            return {}
        if isinstance(parcel, Rows):
            whole = empty(parcel.view).detach()
            if (region := target.layout.region(world.rank())) is not None:
                whole[tuple(slice(*bounds) for bounds in region)].copy_(piece)
            return {parcel.number: Copy(freshness.memory_of(whole))}
        parts = piece.split([size for _, size in parcel.parts])  # Each is to be freed by itself.
        return {
            n: Copy(part.clone() if len(parts) > 1 else part) for (n, _), part in zip(parcel.parts, parts)
        }


def _derived_copy(recipe: derived.Recipe) -> Copy:
    return Copy(freshness.memory_of(derived.made(recipe)))


def from_inline(data: bytes) -> Copy:
    with torch.inference_mode(False):
        return Copy(torch.frombuffer(bytearray(data), dtype=torch.uint8).clone())


def is_verifying() -> bool:
    """Whether to compare the followers' copies with the leader's memory before each use, as `check` does."""
    return os.environ.get("GLOBALMODE_VERIFY_COPIES") == "1"


def checksums(memories: dict[int, Tensor]) -> dict[int, int]:
    with _torch.unseen():
        return {number: checksum(memory.to("cpu", copy=True)) for number, memory in memories.items()}


def verify(expected: dict[int, int], held: dict[int, Any]) -> None:
    """On a follower: raise unless its copies have the checksums that the leader's memory has now."""
    for number, found in checksums({number: held[number].memory for number in expected}).items():
        if found != expected[number]:
            raise GlobalModeError(
                f"a follower's copy of a plain tensor of {len(held[number].memory):,} bytes is stale. The "
                "tensor was written to through a pointer that torch does not know of. After such a write, "
                "call tensor.data_ptr(), or run with --every-rank."
            )
    agreement.check()

"""This rank's part of a global tensor, and the memory that it shares with its views."""

from weakref import ref

import torch
from torch import is_inference_mode_enabled

from globalmode import _torch
from globalmode.comm import agreement, world
from globalmode.comm.agreement import stamp
from globalmode.layouts import Layout
from globalmode.tensor.form import NO_BITS, Form
from globalmode.tensor.sharding import Sharding, everywhere, move
from globalmode.tensor.window import Window, locate


class Part:
    """What a `GlobalTensor` holds.

    A *root* owns dense memory and has no window; it gets a `Store` when something first shares that
    memory. `piece` is None where the values must be fetched or checked before use: call `read`.
    """

    __slots__ = ("__weakref__", "copy", "form", "is_inference", "piece", "stamp", "store", "window")

    def __init__(
        self,
        piece: torch.Tensor | None,
        form: Form,
        window: Window | None = None,
        store: "Store | None" = None,
    ) -> None:
        self.piece = piece
        self.form = form
        self.window = window
        self.store = store
        self.copy: tuple[int, Sharding, torch.Tensor] | None = None
        self.is_inference = is_inference_mode_enabled()
        self.stamp = stamp()

    @property
    def is_direct(self) -> bool:
        return self.window is None or self.window.is_direct

    def shared(self) -> "Store":
        if self.store is None:
            assert self.piece is not None
            self.store = Store(self.piece, self.form)
            self.store.members.append(ref(self))
        return self.store

    def own_window(self) -> Window:
        """The window of a view that is like this tensor in every way."""
        form = self.form
        return self.window or locate(form, form.layout.shape, form.stride, 0, form.dtype, form.bits)

    def view(self, window: Window) -> "Part":
        store = self.store or self.shared()
        part = Part(
            store.cut(window) if window.is_direct and not store.is_watched else None,
            window.form,
            window,
            store,
        )
        store.enrol(part)
        return part

    def read(self) -> torch.Tensor:
        """This rank's piece. For an indirect view that is a collective."""
        if self.piece is not None:
            return self.piece
        store = self.shared()
        store.refresh()
        if self.window is None:
            return store.piece
        return store.cut(self.window) if self.window.is_direct else self.moved(self.form.sharding)

    def moved(self, target: Sharding) -> torch.Tensor:
        """This rank's piece in another sharding, not to be written to."""
        if self.is_direct and not self.form.lopsided:
            return move(self.read(), self.form.sharding, target)
        # These views are copied for each consumer, so the last copy is kept until the memory is written.
        store = self.shared()
        store.refresh()
        if self.copy is not None and self.copy[:2] == (store.version, target) and not store.has_escaped:
            return self.copy[2]
        if self.window is None or self.window.is_direct:
            piece = move(self.read(), self.form.sharding, target)
        elif target == self.form.sharding:
            piece = store.fetch(self.window)
        else:
            return move(self.read(), self.form.sharding, target)
        self.copy = (store.version, target, piece)
        return piece

    def whole(self) -> torch.Tensor:
        """The whole value, on every rank of the world, not to be written to."""
        layout = self.form.layout
        self.declare()
        return move(self.read(), self.form.sharding, everywhere(layout.placement.type, layout.shape))

    def declare(self) -> None:
        """Have the ranks check that they all mean this tensor, before its pieces are put together."""
        if not self.form.layout.is_broadcast:
            agreement.fold(self.stamp)

    def written(self) -> None:
        """To be called after writing into `read()` of a direct part."""
        if self.store is not None:
            self.store.written()

    def assign(self, piece: torch.Tensor, source: Sharding) -> None:
        """Overwrite the values with those of a piece in any sharding."""
        piece = move(piece, source, self.form.sharding)
        if self.window is not None and not self.window.is_direct:
            self.shared().put(self.window, piece)
        elif piece.numel():
            self.read().copy_(piece)
        self.written()

    def expose(self) -> torch.Tensor:
        """The whole value as memory whose changes reach the tensor, which becomes broadcast for that."""
        store = self.shared()
        self.declare()
        store.make_broadcast()
        store.has_escaped = True
        whole = self.whole()
        return self.read() if world.rank() in self.form.layout.placement else whole


class Store:
    """The memory behind a root and all its views.

    `mirror` is a plain tensor that one process would share this memory with, as after `.to()` of a tensor
    that is on that device already. Writes are gathered into it. If the piece could not be a slice of it,
    the store is *watched*: it is refreshed whenever the mirror's version has changed.
    """

    __slots__ = (
        "form",
        "has_escaped",
        "is_watched",
        "members",
        "mirror",
        "piece",
        "prune_at",
        "seen",
        "version",
    )

    def __init__(self, piece: torch.Tensor, form: Form) -> None:
        self.piece = piece
        self.form = form
        self.members: list[ref[Part]] = []
        self.prune_at = 64
        self.version = 0
        self.has_escaped = False  # the user holds this memory too, so `version` may miss a write
        self.mirror: torch.Tensor | None = None
        self.is_watched = False
        self.seen: int | None = None

    def enrol(self, part: Part) -> None:
        self.members.append(ref(part))
        if len(self.members) > self.prune_at:
            self.members = [member for member in self.members if member() is not None]
            self.prune_at = 2 * len(self.members) + 64

    def cut(self, window: Window) -> torch.Tensor:
        """The piece of a direct view."""
        form = window.form
        if 0 in form.piece_shape:
            return _torch.set_bits(
                torch.empty(form.piece_shape, dtype=form.dtype, device=form.device), form.bits
            )
        return _strided(self.piece, form, form.piece_shape, window.piece_stride, window.piece_offset)

    def fetch(self, window: Window) -> torch.Tensor:
        """The whole value of an indirect view, on the ranks of the placement."""
        form = window.form
        element = self._element(window)
        if element is not None:
            one = Sharding(Layout.whole(form.layout.placement, (1,)))
            value = move(self.cut(element), element.form.sharding, one)
            return value.reshape(form.piece_shape)
        whole = self._gathered()
        if world.rank() not in form.layout.placement:
            return form.empty()
        return _strided(whole, form, form.piece_shape, form.stride, window.offset)

    def put(self, window: Window, value: torch.Tensor) -> None:
        """Write the whole value of an indirect view."""
        form = window.form
        element = self._element(window)
        if element is not None:
            if 0 not in element.form.piece_shape:
                self.cut(element).copy_(value)
            return
        whole = self._gathered()
        if world.rank() in form.layout.placement:
            _strided(whole, form, form.piece_shape, form.stride, window.offset).copy_(value.clone())
            self.piece.copy_(move(whole, self._broadcast().sharding, self.form.sharding).clone())

    def written(self) -> None:
        self.version += 1
        if self.mirror is not None:
            whole = everywhere(self.form.device.type, self.form.layout.shape)
            self.mirror.copy_(move(self.piece, self.form.sharding, whole).clone())
            self.seen = _torch.version(self.mirror)

    def refresh(self) -> None:
        if not self.is_watched or self.mirror is None:
            return
        version = _torch.version(self.mirror)
        if version is None or version != self.seen:
            whole = everywhere(self.form.device.type, self.form.layout.shape)
            self.piece.copy_(move(self.mirror, whole, self.form.sharding))
            self.seen = version

    def make_broadcast(self) -> None:
        """Give the root and every view the whole value."""
        if self.form.layout.is_broadcast:
            return
        self.refresh()
        form = self._broadcast()
        if (
            self.mirror is not None
            and self.mirror.shape == form.piece_shape
            and self.mirror.stride() == form.stride
        ):
            self.piece, self.mirror, self.is_watched = self.mirror, None, False
        else:
            self.piece = self._gathered()
        self.form = form
        for member in self.members:
            part = member()
            if part is None:
                continue
            part.copy = None
            if part.window is None:
                part.form, part.piece = form, self.piece
            else:
                old = part.form
                part.window = locate(
                    form, old.layout.shape, old.stride, part.window.offset, old.dtype, old.bits
                )
                part.form, part.piece = part.window.form, self.cut(part.window)
            if self.is_watched:
                part.piece = None

    def _broadcast(self) -> Form:
        layout = self.form.layout
        return self.form.with_sharding(Sharding(Layout.whole(layout.placement, layout.shape)))

    def _gathered(self) -> torch.Tensor:
        form = self._broadcast()
        with torch.inference_mode(self.piece.is_inference()):
            return form.conform(move(self.piece, self.form.sharding, form.sharding))

    def _element(self, window: Window) -> Window | None:
        """A 0-d view as a direct view of one element, so that using it does not gather the root."""
        form = window.form
        if form.shape or self.form.layout.is_partial:
            return None
        element = locate(self.form, (1,), (1,), window.offset, form.dtype, form.bits)
        return element if element.is_direct else None


def _strided(
    memory: torch.Tensor, form: Form, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> torch.Tensor:
    """A view of `memory` with the form's dtype, `offset` elements from its start."""
    if memory.dtype == form.dtype:
        view = memory.as_strided(shape, stride, memory.storage_offset() + offset)
        return (
            view if form.bits == NO_BITS and not form.dtype.is_complex else _torch.set_bits(view, form.bits)
        )
    start = memory.storage_offset() * memory.dtype.itemsize // form.dtype.itemsize
    view = memory.new_empty(0, dtype=form.dtype).set_(memory.untyped_storage(), start + offset, shape, stride)
    return _torch.set_bits(view, form.bits)

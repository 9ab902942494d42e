"""Differentiable steps between layouts, and between plain and global tensors.

A gradient has one value whatever its layout, so a backward step only has to bring it to ranks and to a
device where the earlier ops can use it. A plain tensor's gradient may stay global until it is accumulated.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch

from globalmode import _torch
from globalmode.boxing.memory import with_huge_pages
from globalmode.comm import world
from globalmode.errors import PlacementError
from globalmode.layouts import Layout, Placement, sbp_tuple
from globalmode.sbp import Sbp, broadcast
from globalmode.tensor import strides
from globalmode.tensor.base import GlobalTensor, guard_data_assignment, wrap
from globalmode.tensor.form import Form, form_of
from globalmode.tensor.sharding import Sharding, everywhere, move, unpartial

T = TypeVar("T", bound=torch.Tensor)


class Crossing(torch.autograd.Function):
    """An identity on values, given by how it goes forward and how a gradient comes back."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
    ) -> Any:
        ctx.back = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.back(grad), None, None


def keep_backward_on_this_thread() -> None:
    """Autograd runs a device's nodes on a thread of its own, beside the CPU's, and collectives would race.

    A rank has one device, so it loses nothing by running them all in turn.
    """
    if world.world_size() > 1:
        torch.autograd.set_multithreading_enabled(False)


def cross(tensor: torch.Tensor, forward: Callable[[Any], T], backward: Callable[[Any], torch.Tensor]) -> T:
    guard_data_assignment()
    with _torch.no_torch_function():
        if tensor.requires_grad and torch.is_grad_enabled():
            keep_backward_on_this_thread()  # the loss may be a plain tensor, whose backward() is not seen
            return Crossing.apply(tensor, forward, backward)  # type: ignore[no-any-return,no-untyped-call]
        return forward(tensor)


def piece_in(tensor: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    """This rank's piece of a plain or global tensor in some sharding, not to be written to."""
    if isinstance(tensor, GlobalTensor):
        return tensor._part.moved(sharding)
    return move(tensor.detach(), everywhere(tensor.device.type, tuple(tensor.shape)), sharding)


def form_in(tensor: torch.Tensor, sharding: Sharding) -> Form:
    """The form of a copy of a plain or global tensor."""
    return form_of(sharding, tensor.dtype, strides.dense(tensor.shape, tensor.stride()))


def owned(piece: torch.Tensor, form: Form, source: torch.Tensor | None) -> torch.Tensor:
    """`piece` in the form's order, copied if it shares memory with `source`."""
    shares = source is not None and piece.untyped_storage() is source.untyped_storage()
    if shares or piece.is_conj() or piece.is_neg():
        return with_huge_pages(form.empty()).copy_(piece)
    return form.conform(piece)


def resharded(tensor: torch.Tensor, sharding: Sharding) -> GlobalTensor:
    """A copy of a plain or global tensor in another sharding."""
    back = _gradient_sharding(tensor)

    def forward(source: torch.Tensor) -> GlobalTensor:
        form = form_in(source, sharding)
        if not isinstance(source, GlobalTensor):
            return wrap(owned(piece_in(source, sharding), form, source), form)
        source._part.declare()
        held = source._part.read()
        return wrap(owned(move(held, source._part.form.sharding, sharding), form, held), form)

    return cross(tensor, forward, back)


def borrowed(tensor: torch.Tensor, sharding: Sharding) -> GlobalTensor:
    """`tensor` in another sharding for one op to read. It may share memory on some ranks only."""

    def forward(source: torch.Tensor) -> GlobalTensor:
        form = form_in(source, sharding)
        return wrap(owned(piece_in(source, sharding), form, None), form)

    return cross(tensor, forward, lambda grad: grad)


def mirrored(tensor: torch.Tensor, sharding: Sharding) -> GlobalTensor:
    """A global tensor that stands for a plain one: a write to either reaches the other."""

    def forward(source: torch.Tensor) -> GlobalTensor:
        source = source.detach()
        layout = sharding.layout
        everyone = layout.is_broadcast and sharding == everywhere(source.device.type, layout.shape)
        if everyone:
            form = form_of(sharding, source.dtype, source.stride(), bits=(source.is_conj(), source.is_neg()))
            result = wrap(source, form)
        else:
            form = form_in(source, sharding)
            # Whether a piece is a slice of the source must not depend on the rank.
            outermost = max(
                range(source.ndim), key=lambda dim: (layout.shape[dim] > 1, form.stride[dim]), default=0
            )
            is_slice = (
                form.stride == source.stride() and not layout.is_partial and set(layout.cuts) <= {outermost}
            )
            box = layout.box(world.rank())
            if is_slice and box is not None and not (source.is_conj() or source.is_neg()):
                piece = source[tuple(slice(*bounds) for bounds in box)]
            else:
                piece = owned(piece_in(source, sharding), form, source)
            result = wrap(piece, form)
            store = result._part.shared()
            store.mirror, store.seen, store.is_watched = source, _torch.version(source), not is_slice
            if store.is_watched:
                result._part.piece = None
        result._part.shared().has_escaped = True
        return result

    result = cross(tensor, forward, lambda grad: grad)
    if result.requires_grad and tensor.is_leaf:
        result.retain_grad()
    return result


def gathered(tensor: GlobalTensor) -> torch.Tensor:
    """A plain copy of the whole value, on every rank of the world."""

    def forward(source: GlobalTensor) -> torch.Tensor:
        form = source._part.form
        whole = form.with_sharding(everywhere(form.layout.placement.type, form.layout.shape))
        source._part.declare()
        held = source._part.read()
        return owned(move(held, form.sharding, whole.sharding), whole, held)

    return cross(tensor, forward, _gradient_sharding(tensor))


def relayout(tensor: GlobalTensor, placement: Placement | None, sbp: object) -> GlobalTensor:
    """`GlobalTensor.to_global`."""
    form = tensor._part.form
    source = form.layout
    placement = source.placement if placement is None else checked(placement)
    if sbp is None:
        same_axes = placement.ndim == source.placement.ndim
        sbp = (broadcast,) * placement.ndim if source.is_broadcast and not same_axes else source.sbp
    target = target_layout(placement, sbp_tuple(sbp, placement), source.shape)
    if target.sbp == source.sbp and form.sharding.cycles == 1 and not form.lopsided:
        if placement == source.placement:
            return tensor
        if placement.same_ranks(source.placement):
            target = source.on(placement.type)
    return resharded(tensor, Sharding(target))


def local_piece(tensor: GlobalTensor) -> torch.Tensor:
    """`GlobalTensor.to_local`."""
    layout = tensor._part.form.layout

    def forward(source: GlobalTensor) -> torch.Tensor:
        part = source._part
        part.shared().has_escaped = True
        return move(part.read(), part.form.sharding, Sharding(layout)).detach()

    return cross(tensor, forward, lambda grad: from_piece(grad, unpartial(layout)))


def from_piece(piece: torch.Tensor, layout: Layout) -> GlobalTensor:
    """A global tensor made of each rank's `piece`, sharing its memory if that is contiguous."""
    source_shape, source_device = piece.shape, piece.device

    def forward(source: torch.Tensor) -> GlobalTensor:
        form = form_of(Sharding(layout), source.dtype)
        inside = world.rank() in layout.placement
        result = wrap(owned(source.detach().to(form.device), form, None) if inside else form.empty(), form)
        result._part.shared().has_escaped = True
        return result

    def backward(grad: torch.Tensor) -> torch.Tensor:
        own = local_piece(resharded(grad, Sharding(unpartial(layout))))
        return (own if world.rank() in layout.placement else own.new_zeros(source_shape)).to(source_device)

    return cross(piece, forward, backward)


def checked(placement: object) -> Placement:
    if not isinstance(placement, Placement):
        raise PlacementError(
            f"{placement!r} is not a placement. Make one with gm.placement('cpu', ranks=[0, 1])."
        )
    return placement


@lru_cache(maxsize=1024)
def target_layout(placement: Placement, sbp: tuple[Sbp, ...], shape: tuple[int, ...]) -> Layout:
    """A freshly cut layout."""
    return Layout.of(placement, sbp, shape)


def _gradient_sharding(tensor: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """How to bring a gradient back to where `tensor` is."""
    if not isinstance(tensor, GlobalTensor):
        device = tensor.device
        return lambda grad: grad.to(device)
    layout, cycles = tensor._part.form.sharding

    def backward(grad: torch.Tensor) -> torch.Tensor:
        # On the same ranks any layout will do, and a partial sum is better left to the gradient buckets.
        if isinstance(grad, GlobalTensor) and grad.placement == layout.placement:
            return grad
        return resharded(grad, Sharding(unpartial(layout), cycles))

    return backward

"""Differentiable conversions between layouts, and between plain and global tensors.

A gradient has one value whatever its layout, so a backward function only has to bring it to ranks and to a
device where the earlier ops can use it. A plain tensor's gradient may stay global until it is accumulated.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.comm import world
from globalmode.dispatch import patches
from globalmode.engine import commands
from globalmode.engine.commands import Access, Sharing
from globalmode.layouts import Layout, Placement, naming, sbp_tuple
from globalmode.sbp import Sbp, broadcast
from globalmode.tensor.global_tensor import GlobalTensor, versioned_with
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.sharding import Sharding, target_layout, unpartial
from globalmode.tensor.validation import checked

T = TypeVar("T", bound=Tensor)


class Redistribute(torch.autograd.Function):
    """An autograd function that keeps the value: `forward` converts the tensor, `backward` its gradient."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
    ) -> Any:
        ctx.back = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None


def keep_backward_on_this_thread() -> None:
    """Autograd runs a device's nodes on a thread of its own, beside the CPU's, and collectives would race.

    A rank has one device, so it loses nothing by running them all in turn.
    """
    if world.world_size() > 1:
        torch.autograd.set_multithreading_enabled(False)


def differentiable(tensor: Tensor, forward: Callable[[Any], T], backward: Callable[[Any], Tensor]) -> T:
    """`forward(tensor)`, with `backward` as its derivative."""
    patches.apply()
    with _torch.no_torch_function():
        if tensor.requires_grad and torch.is_grad_enabled():
            keep_backward_on_this_thread()  # the loss may be a plain tensor, whose backward() is not seen
            return Redistribute.apply(tensor, forward, backward)  # type: ignore[no-any-return,no-untyped-call]
        return forward(tensor)


def resharded(tensor: Tensor, sharding: Sharding) -> GlobalTensor:
    """A copy of a plain or global tensor in another sharding."""
    return differentiable(
        tensor, lambda t: commands.redistribute(t, sharding, Sharing.COPY), _back_to(tensor)
    )


def borrowed(tensor: Tensor, sharding: Sharding) -> GlobalTensor:
    """`tensor` in another sharding for one op to read. It may share memory on some ranks only."""
    return _aliased(tensor, sharding, Sharing.BORROW)


def sent(tensor: GlobalTensor, sharding: Sharding) -> GlobalTensor:
    """As `borrowed`, but on other ranks, from which its gradient comes back."""
    return _aliased(tensor, sharding, Sharing.BORROW, _back_to(tensor))


def mirrored(tensor: Tensor, sharding: Sharding) -> GlobalTensor:
    """A global tensor that stands for a plain one: a write to either reaches the other."""
    result = _aliased(tensor, sharding, Sharing.MIRROR)
    if result.requires_grad and tensor.is_leaf:
        result.retain_grad()
    return result


def _aliased(
    tensor: Tensor, sharding: Sharding, sharing: Sharing, backward: Callable[[Any], Any] = lambda grad: grad
) -> GlobalTensor:
    def forward(source: Tensor) -> GlobalTensor:
        return versioned_with(source, commands.redistribute(source, sharding, sharing))

    return differentiable(tensor, forward, backward)


def gathered(tensor: GlobalTensor) -> Tensor:
    """A plain copy of the whole value, on every rank of the world."""
    return differentiable(tensor, lambda t: commands.read(t, Access.COPY), _back_to(tensor))


def relayout(tensor: GlobalTensor, placement: Placement | None, sbp: object) -> GlobalTensor:
    """`GlobalTensor.to_global`."""
    spec = spec_of(tensor)
    source = spec.layout
    with naming("to_global"):
        if source.placement.is_regrouped and placement is None and isinstance(sbp, Sbp):
            placement = Placement(source.placement.type, source.placement.flat)
        placement = source.placement if placement is None else checked(placement)
        if sbp is None and source.placement.is_regrouped and placement.ndim == 1:
            sbp = source.moved_to(placement).sbp
        elif sbp is None:
            same_axes = placement.ndim == source.placement.ndim
            sbp = (broadcast,) * placement.ndim if source.is_broadcast and not same_axes else source.sbp
        target = target_layout(placement, sbp_tuple(sbp, placement), source.shape)
    if target.sbp == source.sbp and spec.sharding.cycles == 1 and not spec.lopsided:
        if placement == source.placement:
            return tensor
        if placement.same_ranks(source.placement):
            target = source.on(placement.type)
    return resharded(tensor, Sharding(target))


def with_gradient_as(tensor: GlobalTensor, sbp: object) -> GlobalTensor:
    """A view of `tensor`, whose gradient is boxed to `sbp` on its way back."""
    with naming("to_global"):
        sharding = Sharding(
            target_layout(tensor.placement, sbp_tuple(sbp, tensor.placement), tuple(tensor.shape))
        )
    with _torch.no_torch_function():
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        keep_backward_on_this_thread()
        view: Any = tensor.view_as(tensor)
        view.register_hook(lambda grad: None if grad is None else resharded(grad, sharding))
        return view  # type: ignore[no-any-return]


def local_piece(tensor: GlobalTensor) -> Tensor:
    """`GlobalTensor.to_local`."""
    layout = tensor.global_layout

    def forward(source: GlobalTensor) -> Tensor:
        return versioned_with(source, commands.read(source, Access.PIECE).detach())

    return differentiable(tensor, forward, lambda grad: from_piece(grad, unpartial(layout)))


def from_piece(piece: Tensor, layout: Layout) -> GlobalTensor:
    """A global tensor made of each rank's `piece`, sharing its memory if that is contiguous."""
    shape, device = piece.shape, piece.device

    def backward(grad: Tensor) -> Tensor:
        own = local_piece(resharded(grad, Sharding(unpartial(layout))))
        return (own if world.rank() in layout.placement else own.new_zeros(shape)).to(device)

    return differentiable(piece, lambda t: versioned_with(t, commands.from_local(t, layout)), backward)


def _back_to(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """How to bring a gradient back to where `tensor` is."""
    if not isinstance(tensor, GlobalTensor):
        device = tensor.device
        return lambda grad: grad.to(device)
    sharding = spec_of(tensor).sharding

    def backward(grad: Tensor) -> Tensor:
        # On the same ranks any layout will do, and a partial sum is better left to the gradient buckets.
        if isinstance(grad, GlobalTensor) and grad.placement == sharding.layout.placement:
            return grad
        return resharded(grad, sharding.summed())

    return backward

"""Where a program meets the rest: `enter` takes tensors apart into pieces, and `leave` makes one of a piece.

Between the two, autograd works on plain pieces, so the backward pass runs no Python per op either. That makes
the gradient of a broadcast value's piece one term of a sum, and leaves that of a split value's piece split.
Each of the two functions is the other's derivative.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.cache import Cache
from globalmode.comm import agreement
from globalmode.dispatch.redistribute import keep_backward_on_this_thread
from globalmode.engine import commands
from globalmode.layouts import Layout
from globalmode.programs.replay.gradients import accumulator
from globalmode.sbp import broadcast, partial_sum
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor, versioned_with
from globalmode.tensor.metadata import spec_of, stamp_of
from globalmode.tensor.pieces import piece_in, piece_of, whole_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import TensorSpec, make_spec
from globalmode.tensor.wrapping import wrap

_DUAL = {broadcast: partial_sum, partial_sum: broadcast}


class Miss(Exception):
    """The program does not hold for this call. It has changed nothing, so the Python can still run."""


class Pattern:
    """A recorded spec, and the like of it at other sizes: every rank keeps its share of a split dimension."""

    def __init__(self, example: TensorSpec, is_plain: bool = False) -> None:
        self.example, self.is_plain = example, is_plain
        self._by_piece: Cache[Any, TensorSpec] = Cache({example.piece_shape: example})
        self._by_whole: Cache[Any, TensorSpec] = Cache({example.shape: example})

    def of_piece(self, shape: torch.Size) -> TensorSpec:
        spec = self._by_piece.get(shape)
        if spec is None:
            sizes = zip(shape, self.example.shape, self.example.piece_shape, strict=True)
            whole = [size if total == own else size * total // own for size, total, own in sizes]
            spec = self._by_piece.keep(shape, self.of_whole(torch.Size(whole)))
        return spec

    def of_whole(self, shape: torch.Size) -> TensorSpec:
        spec = self._by_whole.get(shape)
        if spec is None:
            old, layout = self.example, self.example.layout
            if len(shape) != len(old.shape) or any(
                extent * shape[dim] % old.shape[dim] or not shape[dim]
                for dim, extents in layout.cuts.items()
                for extent in extents
            ):
                raise Miss
            cuts = {d: [n * shape[d] // old.shape[d] for n in extents] for d, extents in layout.cuts.items()}
            sharding = Sharding(Layout.of(layout.placement, layout.sbp, shape, cuts))
            stride = strides.ordered_like(shape, old.stride)
            spec = self._by_whole.keep(shape, make_spec(sharding, old.dtype, stride, old.lopsided))
        return spec

    @cached_property
    def of_gradient(self) -> "Pattern":
        spec, layout = self.example, self.example.layout
        sbp = tuple(_DUAL.get(entry, entry) for entry in layout.sbp)
        dual = Sharding(Layout(layout.placement, sbp, layout.shape, layout.extents), spec.sharding.cycles)
        return Pattern(make_spec(dual, spec.dtype, spec.stride, spec.lopsided))


def piece(tensor: Tensor, pattern: Pattern) -> Tensor:
    """This rank's piece. A tensor that the engine has laid out otherwise this time is boxed."""
    if pattern.is_plain:
        return whole_of(tensor)
    sharding = pattern.of_whole(tensor.shape).sharding
    if isinstance(tensor, GlobalTensor):
        if spec_of(tensor).sharding == sharding:
            return piece_of(tensor)
        agreement.fold(stamp_of(tensor))
    return piece_in(tensor, sharding)


def joined(own: Tensor, pattern: Pattern) -> Tensor:
    if pattern.is_plain:
        return own
    spec = pattern.of_piece(own.shape)
    agreement.fold(1)  # for a stamp of its own
    return wrap(spec.conform(own), spec)


def enter(patterns: Sequence[Pattern], *tensors: Tensor) -> Any:
    """`piece` of each tensor, for autograd. Their gradients go on together, once all are known."""
    keep_backward_on_this_thread()
    with torch.enable_grad():
        return _Enter.apply(patterns, *tensors)  # type: ignore[no-untyped-call]


def leave(own: Tensor, pattern: Pattern) -> Tensor:
    """`joined`, for autograd."""
    with torch.enable_grad():
        return _Leave.apply(own, pattern)  # type: ignore[no-untyped-call,no-any-return]


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, patterns: Sequence[Pattern], *tensors: Tensor) -> Any:
        ctx.patterns = patterns
        ctx.leaves = [tensor if tensor.is_leaf and tensor.requires_grad else None for tensor in tensors]
        ctx.set_materialize_grads(False)
        return tuple(
            versioned_with(t, piece(t, pattern).detach())
            if isinstance(t, GlobalTensor)
            else piece(t, pattern).detach()
            for t, pattern in zip(tensors, patterns)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        with _torch.no_torch_function():
            return None, *commands.replay(_pass_on, list(grads), ctx.leaves, ctx.patterns)


def _pass_on(grads: list[Any], leaves: Sequence[Any], patterns: Sequence[Pattern]) -> list[Tensor | None]:
    """The gradients for autograd to go on with. Those of ordinary weights take a shorter way."""
    taken = [
        position
        for position, (grad, leaf) in enumerate(zip(grads, leaves))
        if grad is not None and leaf is not None and accumulator.takes(leaf)
    ]
    if taken:
        accumulator.add([leaves[position] for position in taken], [grads[position] for position in taken])
    for position in taken:
        grads[position] = None
    return list(map(whole_gradient, grads, patterns))


def whole_gradient(own: Tensor | None, pattern: Pattern) -> Tensor | None:
    if own is None:
        return None
    dual = pattern.of_gradient
    if not dual.example.layout.is_partial:  # Autograd may have handed the same memory to another input.
        own = own.clone()
    return leave(own, dual) if own.requires_grad else joined(own, dual)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, pattern: Pattern) -> Any:
        ctx.pattern = pattern
        ctx.set_materialize_grads(False)
        return own.detach() if pattern.is_plain else versioned_with(own, joined(own.detach(), pattern))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,), dual = grads, ctx.pattern.of_gradient
        with _torch.no_torch_function():
            if grad is None:
                return None, None
            if grad.requires_grad:
                return commands.replay(enter, [dual], grad)[0], None
            return commands.replay(piece, grad, dual).detach(), None


def share_of(size: int, own: int, total: int) -> int:
    """This rank's part of a split dimension, of which it holds `own` in every `total`."""
    if size % total or size <= 0:
        raise Miss
    return size // total * own


def counted(results: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    if len(results) != count:
        raise Miss
    return results

"""Calls of a program that use sharded weights: each gathers them, and keeps them for no longer than it runs.

Autograd works on plain pieces here, and would save the whole weight. So it is given a note of where the saved
tensor lies in the weight, from which the backward pass gathers it again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.dispatch.redistribute import keep_backward_on_this_thread
from globalmode.engine import commands, sharded_gradients
from globalmode.programs.replay.pieces import Pattern, whole_gradient
from globalmode.tensor.gathering import gathered
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_of


def with_whole(
    call: Callable[..., Any], patterns: Sequence[Pattern], has_gradients: bool, *weights: GlobalTensor
) -> Any:
    """`call` of the whole weights. Their patterns are broadcast, and have the dtypes that the call takes."""
    pairs = list(zip(weights, patterns))
    if not (has_gradients and torch.is_grad_enabled()):
        return call(*[_whole(weight, pattern) for weight, pattern in pairs])
    keep_backward_on_this_thread()
    wholes = [_Gather.apply(*pair) for pair in pairs]  # type: ignore[no-untyped-call]
    # The hooks last as long as the graph, and so must not hold the wholes.
    places = {
        id(whole.untyped_storage()): (*pair, whole.stride(), whole.storage_offset())
        for whole, pair in zip(wholes, pairs)
    }

    def pack(tensor: Tensor) -> _Saved:
        place = places.get(id(tensor.untyped_storage()))
        if place is None:
            return _Saved(tensor.detach(), _torch.version(tensor))
        weight, pattern, stride, start = place
        view = tensor.shape, tensor.stride(), tensor.storage_offset() - start
        return _Saved(weight, _torch.version(weight), pattern, stride, view)

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        return call(*wholes)


def _whole(weight: GlobalTensor, pattern: Pattern) -> Tensor:
    return piece_of(gathered(weight, pattern.example.dtype))


class _Saved(NamedTuple):
    """A tensor as it is or, with a `pattern`, the `view` of a weight that is whole with this `stride`."""

    tensor: Any
    version: int | None
    pattern: Pattern | None = None
    stride: tuple[int, ...] = ()
    view: Any = None


def _unpack(saved: _Saved) -> Tensor:
    with _torch.no_torch_function(), torch.no_grad():
        if (version := _torch.version(saved.tensor)) != saved.version:  # Hooks turn autograd's own check off.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor is at version {version}; expected version {saved.version} instead."
            )
        if saved.pattern is None:
            return saved.tensor  # type: ignore[no-any-return]
        whole = commands.replay(_whole, saved.tensor, saved.pattern)
        if whole.stride() != saved.stride:
            whole = whole.new_empty_strided(whole.shape, saved.stride).copy_(whole)
        shape, stride, offset = saved.view
        return whole.as_strided(shape, stride, whole.storage_offset() + offset)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: GlobalTensor, pattern: Pattern) -> Any:
        ctx.spec, ctx.pattern = spec_of(weight), pattern
        ctx.set_materialize_grads(False)
        return _whole(weight, pattern).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        with _torch.no_torch_function():
            return commands.replay(_scattered, grads[0], ctx.spec, ctx.pattern), None


def _scattered(term: Tensor | None, weight: Any, pattern: Pattern) -> Tensor | None:
    spec = weight.with_sharding(weight.sharding)
    if term is None or term.requires_grad or not sharded_gradients.can_start(spec):
        return whole_gradient(term, pattern)
    _torch.after_backward(lambda: commands.replay(sharded_gradients.finish))
    return sharded_gradients.start(term, spec, None, True)

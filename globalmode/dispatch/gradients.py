"""Giving each leaf a gradient in its own layout.

Autograd stores a gradient through a handful of aten ops, which reach `torch_dispatch` like any others. So no
hook has to be put on any parameter, and this also works for a plain weight that is several plain ops away
from the nearest global tensor. Partial sums are added up in buckets, while the backward pass goes on.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import Args
from globalmode.comm import world
from globalmode.dispatch import gradient_guards
from globalmode.engine import commands
from globalmode.engine.commands import Sharing
from globalmode.layouts import Layout
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.sharding import Sharding, everywhere, unpartial
from globalmode.tensor.spec import TensorSpec, make_spec
from globalmode.tensor.strides import Ints

aten = torch.ops.aten

STORING_OPS = frozenset(
    [
        aten.detach.default,
        aten.clone.default,
        aten.new_empty_strided.default,
        aten.copy_.default,
        aten.add_.Tensor,
        aten.add.Tensor,
    ]
)


@lru_cache(maxsize=4096)
def _gradient_spec(
    own: Sharding | None,
    device_type: str,
    shape: Ints,
    stride: Ints,
    dtype: torch.dtype,
    grad: TensorSpec | None,
) -> tuple[TensorSpec, bool]:
    """The spec of a leaf's gradient, and whether `grad` needs only summing to have it."""
    sharding = everywhere(device_type, shape) if own is None else own.summed()
    spec = make_spec(sharding, dtype, strides.dense(shape, stride))
    if grad is None or not grad.layout.is_partial or grad.layout.cuts:
        return spec, False
    # Ranks outside a placement hold nothing, and so would fill their buckets at another pace.
    is_everywhere = 1 < len(spec.layout.placement.flat) == world.world_size()
    summed = Layout.whole(spec.layout.placement, shape) if sharding.is_stored else spec.layout
    return spec, is_everywhere and unpartial(grad.layout) == summed


forget_specs = _gradient_spec.cache_clear
"""For when the number of ranks changes."""


def accumulate(op: Op, args: Args, leaf: Tensor) -> Any:
    """Carry out one of the `STORING_OPS` for `leaf`, or return NotImplemented if it needs no care."""
    gradient_guards.finish_for(leaf)  # it has a sum under way from an outer pass, or from one that failed
    own = spec_of(leaf).sharding if isinstance(leaf, GlobalTensor) else None
    grad, held = args[-1], args[0] if len(args) == 2 else None
    given = spec_of(grad) if isinstance(grad, GlobalTensor) else None
    spec, is_term = _gradient_spec(own, leaf.device.type, tuple(leaf.shape), leaf.stride(), leaf.dtype, given)

    if op is aten.new_empty_strided.default:
        return spec.empty() if own is None else commands.create(spec)
    if given is None or given.shape != spec.shape or (own is not None and given.sharding == spec.sharding):
        return NotImplemented
    if op is aten.add.Tensor:
        return NotImplemented if own else _whole(args[0]) + _whole(grad)
    if is_term and op is not aten.clone.default and not _torch.has_accumulation_hooks(leaf):
        pending = commands.sum_gradient(grad, spec, own is not None, held, op is aten.copy_.default)
        if pending is not None:
            gradient_guards.guard(leaf, held=held, is_in_bucket=pending.is_in_bucket)
            return pending.tensor
    if held is not None:
        return NotImplemented
    result = commands.redistribute(grad, spec.sharding, Sharing.COPY, spec.stride)
    return commands.read(result) if own is None else result


def _whole(tensor: Tensor) -> Tensor:
    return commands.read(tensor) if isinstance(tensor, GlobalTensor) else tensor.detach()

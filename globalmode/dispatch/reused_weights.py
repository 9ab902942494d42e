"""Reduce-scattering early the gradients of a sharded weight that is used several times.

Autograd adds up a weight's gradients only when it has the last of them. After two forward passes, a rank
would hold all whole gradients of the second until the backward pass had reached the first. `autograd.grad`
would even return them whole.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from globalmode import _torch
from globalmode.arguments import Args, Kwargs, operands
from globalmode.dispatch.redistribute import resharded
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_stored, spec_of
from globalmode.tensor.sharding import Sharding

is_needed = False
"""Whether any weight has been sharded. Until then no graph is searched."""


@contextmanager
def scattered_early(func: Any, args: Args, kwargs: Kwargs) -> Iterator[None]:
    """Around a call of `backward` or `grad`."""
    with ExitStack() as hooks:
        if is_needed:
            with _torch.no_torch_function():
                roots = operands(args[:1] or [kwargs.get("tensors"), kwargs.get("outputs")])
                for weight, edges in _edges_to_weights([root.grad_fn for root in roots]).values():
                    if len(edges) > 1 or func is torch.autograd.grad:
                        for node, position in edges:
                            hook = partial(_scatter, position, spec_of(weight).sharding)
                            hooks.callback(node.register_hook(hook).remove)
        yield


def _edges_to_weights(roots: Sequence[Any]) -> dict[Any, tuple[GlobalTensor, list[tuple[Any, int]]]]:
    """By each node that adds up gradients for a sharded weight: the weight, and the nodes that feed it."""
    found: dict[Any, tuple[GlobalTensor, list[tuple[Any, int]]]] = {}
    pending = [root for root in roots if root is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        for position, (target, _) in enumerate(node.next_functions):
            if target is None:
                continue
            if is_stored(weight := _torch.leaf_behind(target)):
                found.setdefault(target, (weight, []))[1].append((node, position))
            if target not in seen:
                seen.add(target)
                pending.append(target)
    return found


def _scatter(position: int, sharding: Sharding, grads: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    grad = grads[position]
    if not isinstance(grad, GlobalTensor) or is_stored(grad) or grad.shape != sharding.layout.shape:
        return None
    return *grads[:position], resharded(grad, sharding), *grads[position + 1 :]

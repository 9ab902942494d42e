"""`sbp.auto`: whole tensors are split between samples when they reach heavy work.

Going from broadcast to split sends nothing, so the batch is found however it came into the program.
Only the operand that carries the samples is split here; the op's rule then slices the others to match.
"""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import operands, substituted
from globalmode.dispatch import GlobalTensor, flops, redistribute
from globalmode.dispatch.torch_function import call
from globalmode.engine import commands
from globalmode.layouts import Layout, Placement, balanced
from globalmode.mode.block import Block
from globalmode.sbp import split
from globalmode.tensor.metadata import is_foreign
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import can_be_global

Batch = tuple[list[Tensor], int] | None
"""The operands that carry the samples, and along which dimension."""


def _rows(input: Tensor, *_: Any, **__: Any) -> Batch:
    return ([input], 0) if input.ndim > 1 and not _is_weight(input) else None


def _images(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Batch:
    return _rows(input) if input.ndim == weight.ndim else None


def _tokens(
    input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Batch:
    # A vector of indices is as likely to be positions as samples, and looking it up whole is cheap.
    return _rows(input) if max_norm is None else None


def _product(
    input: Tensor, other: Tensor | None = None, *_: Any, mat2: Tensor | None = None, **__: Any
) -> Batch:
    other = mat2 if other is None else other
    if not isinstance(input, Tensor) or not isinstance(other, Tensor):
        return None
    if other.ndim > max(input.ndim, 2):
        return _rows(other)
    if _is_weight(input) and other.ndim == 2 and not _is_weight(other):
        return [other], 1
    return _rows(input)


def _reversed_product(input: Tensor, other: Tensor) -> Batch:
    return _product(other, input)


def _added_product(input: Tensor, *matrices: Tensor, **named: Any) -> Batch:
    return _product(
        *matrices, *(named[name] for name in ("mat1", "mat2", "batch1", "batch2") if name in named)
    )


def _attention(query: Tensor, *_: Any, **__: Any) -> Batch:
    return _rows(query) if query.ndim > 2 else None


def _multi_head(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Batch:
    return ([query, key, value], 1) if query.ndim == 3 else None


def _recurrent(input: Tensor, *rest: Any) -> Batch:
    is_packed = isinstance(rest[2], list | tuple)
    return None if is_packed or input.ndim != 3 else ([input], 0 if rest[-1] else 1)


def _einsum(equation: Any, *given: Any) -> Batch:
    tensors = operands(given)
    if not isinstance(equation, str) or len(tensors) < 2:
        return None
    inputs, _, output = equation.replace(" ", "").partition("->")
    lead = "..." if output.startswith("...") or not output else output[0]
    for letters, tensor in zip(inputs.split(","), tensors):
        if (
            letters.startswith(lead)
            and (lead != "..." or tensor.ndim > len(letters) - 3)
            and not _is_weight(tensor)
        ):
            return [tensor], 0
    return None


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(_torch.base(tensor), torch.nn.Parameter)


_HEAVY: dict[Any, Callable[..., Batch]] = {
    F.linear: _rows,
    F.bilinear: _rows,
    F.embedding: _tokens,
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head,
    torch.einsum: _einsum,
    Tensor.__rmatmul__: _reversed_product,
    **dict.fromkeys(flops.CONVOLUTIONS + flops.TRANSPOSED_CONVOLUTIONS, _images),
    **dict.fromkeys(flops.PRODUCTS, _product),
    **dict.fromkeys(flops.ADDED_PRODUCTS, _added_product),
    **dict.fromkeys(flops.RECURRENT_LAYERS, _recurrent),
    **dict.fromkeys(flops.RECURRENT_CELLS, _rows),
}
"""The heavy functions, each with the way to find the batch among its arguments."""

_flattened: deque[tuple[ref[Tensor], int]] = deque(maxlen=8)
"""The latest tensors whose first dimension was merged with others, and how many samples each holds."""


def _reshape(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else None
    if isinstance(source, GlobalTensor):
        result = call(func, args, kwargs)
        if not source.global_layout.is_broadcast:
            return result
    else:
        result = func(*args, **kwargs)
    if source is None or _torch.is_jit_tracing():
        return result
    if 1 < result.ndim < source.ndim and result.shape[0] > source.shape[0] > 0:
        samples = _samples(source, 0)
        if result.shape[0] % samples == 0:
            _flattened.append((ref(result), samples))
    return result


def _samples(tensor: Tensor, dim: int) -> int:
    rows = tensor.shape[dim]  # an in-place op may have changed it since the tensor was flattened
    counts = (count for known, count in tuple(_flattened) if dim == 0 and known() is tensor)
    return next((count for count in counts if rows and rows % count == 0), rows)


def _heavy(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], GlobalTensor) and not args[0].global_layout.is_broadcast:
        return call(func, args, kwargs)
    split = {id(whole): result for whole, _, result in split_batch(block, func, args, kwargs)}
    if not split:
        return _counted(block, func, args, kwargs)
    return call(func, *substituted(args, kwargs, [split.get(id(t), t) for t in operands(args, kwargs)]))


def split_batch(
    block: Block, func: Any, args: Any, kwargs: dict[str, Any]
) -> list[tuple[Tensor, int, GlobalTensor]]:
    """Split heavy work unless it is split already. Gives each operand, its samples, and what replaces it."""
    spread = [tensor for tensor in operands(args, kwargs) if isinstance(tensor, GlobalTensor)]
    if not block.splits or func not in _HEAVY or not all(t.global_layout.is_broadcast for t in spread):
        return []
    placement = spread[0].placement if spread else block.placement
    assert placement is not None
    if len(placement.flat) == 1 or _torch.call_context() is _torch.TRANSFORMED or _torch.is_recording():
        return []
    with _torch.no_torch_function():
        found = find_batch(func, args, kwargs)
        return [(whole, samples, _split(whole, dim, samples, placement)) for whole, dim, samples in found]


def find_batch(func: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Tensor, int, int]]:
    """The operands of heavy work to split: each with its dimension, and how many samples lie along that."""
    try:
        batch = _HEAVY[func](*args, **kwargs)
    except (TypeError, AttributeError, IndexError):  # the call itself will say what is wrong
        return []
    if batch is None or not all(can_be_global(t) and not is_foreign(t) for t in operands(args, kwargs)):
        return []
    tensors, dim = batch
    return [(t, dim, _samples(t, dim)) for t in tensors] if _samples(tensors[0], dim) > 1 else []


def _split(tensor: Tensor, dim: int, samples: int, placement: Placement) -> GlobalTensor:
    if not isinstance(tensor, GlobalTensor):
        commands.compare(tensor)
    return redistribute.borrowed(
        tensor, between_samples(placement, tensor.device.type, tuple(tensor.shape), dim, samples)
    )


@lru_cache(maxsize=256)
def between_samples(
    placement: Placement, device_type: str, shape: tuple[int, ...], dim: int, samples: int
) -> Sharding:
    extents = [count * shape[dim] // samples for count in balanced(samples, *placement.shape)]
    return Sharding(
        Layout.of(placement.with_type(device_type), [split(dim)] * placement.ndim, shape, {dim: extents})
    )


def _counted(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call as it is, and count its arithmetic if every rank does all of it."""
    tensors = operands(args, kwargs)
    if any(isinstance(tensor, GlobalTensor) for tensor in tensors):
        return call(func, args, kwargs)
    result = func(*args, **kwargs)
    if _torch.is_jit_tracing():  # sizes are traced tensors here
        return result
    if (
        commands.is_traced()
        and func in flops.FLOP_COUNTERS
        and result is not NotImplemented
        and all(can_be_global(t) or is_foreign(t) for t in tensors)
    ):
        commands.report(flops=flops.FLOP_COUNTERS[func](result, tensors))
    return result


_RESHAPES = [Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten]

COUNTED = dict.fromkeys(_HEAVY, _counted)
HANDLERS = dict.fromkeys(_HEAVY, _heavy) | dict.fromkeys(_RESHAPES, _reshape)

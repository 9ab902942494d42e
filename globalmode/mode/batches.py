"""Finding the batch among the arguments of heavy work, and how many samples it holds."""

from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import operands
from globalmode.dispatch import flops
from globalmode.tensor.metadata import is_foreign
from globalmode.tensor.spec import can_be_global

Batch = tuple[list[Tensor], int] | None
"""The operands that carry the samples, and along which dimension."""


def _rows(input: Tensor, *_: Any, **__: Any) -> Batch:
    return ([input], 0) if input.ndim > 1 and not is_weight(input) else None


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
    if is_weight(input) and other.ndim == 2 and not is_weight(other):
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
            and not is_weight(tensor)
        ):
            return [tensor], 0
    return None


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(_torch.base(tensor), torch.nn.Parameter)


HEAVY: dict[Any, Callable[..., Batch]] = {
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


def note_reshape(source: Tensor, result: Tensor) -> None:
    if 1 < result.ndim < source.ndim and result.shape[0] > source.shape[0] > 0:
        samples = samples_in(source, 0)
        if result.shape[0] % samples == 0:
            _flattened.append((ref(result), samples))


def samples_in(tensor: Tensor, dim: int) -> int:
    rows = tensor.shape[dim]  # an in-place op may have changed it since the tensor was flattened
    counts = (count for known, count in tuple(_flattened) if dim == 0 and known() is tensor)
    return next((count for count in counts if rows and rows % count == 0), rows)


def are_ordinary(tensors: list[Tensor]) -> bool:
    return all(can_be_global(tensor) and not is_foreign(tensor) for tensor in tensors)


def find_batch(func: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Tensor, int, int]]:
    """The operands of heavy work to split: each with its dimension, and how many samples lie along that."""
    batch = batch_of(func, args, kwargs)
    if batch is None or not are_ordinary(operands(args, kwargs)):
        return []
    tensors, dim = batch
    return [(t, dim, samples_in(t, dim)) for t in tensors] if samples_in(tensors[0], dim) > 1 else []


def batch_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Batch:
    try:
        return HEAVY[func](*args, **kwargs)
    except (TypeError, AttributeError, IndexError):  # the call itself will say what is wrong
        return None

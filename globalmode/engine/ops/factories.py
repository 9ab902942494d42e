"""Ops that make a tensor after the pattern of a global one, or move one to another device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, name_of
from globalmode.boxing import box
from globalmode.comm import world
from globalmode.engine import op_log
from globalmode.engine.ops.by_rule import compute
from globalmode.layouts import Layout
from globalmode.sbp import broadcast
from globalmode.tensor import strides
from globalmode.tensor.gathering import note_cast
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.half_terms import unrounded_terms, wrap_rounded
from globalmode.tensor.metadata import is_stored, spec_of
from globalmode.tensor.pieces import piece_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import TensorSpec, make_spec
from globalmode.tensor.wrapping import wrap

FILLS: dict[str, Any] = {
    "empty_like": None,
    "new_empty": None,
    "new_empty_strided": None,
    "zeros_like": 0,
    "new_zeros": 0,
    "ones_like": 1,
    "new_ones": 1,
    "full_like": ...,
    "new_full": ...,
}
"""What each factory fills its result with; `...` is its last argument."""


def following(
    pattern: TensorSpec, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device_type: str
) -> TensorSpec:
    """A spec that is split as `pattern` is, along each dimension that has the same size."""
    layout = pattern.layout
    is_dense = strides.is_dense(shape, stride)
    kept = {
        dim: extents
        for dim, extents in layout.cuts.items()
        if is_dense and dim < len(shape) and shape[dim] == layout.shape[dim]
    }
    sbp = [entry if entry.dim in kept else broadcast for entry in layout.sbp]
    result = Layout.of(layout.placement.with_type(device_type), sbp, shape, kept)
    sharding = pattern.sharding._replace(layout=result) if kept else Sharding(result)
    return make_spec(sharding, dtype, stride, pattern.lopsided if kept else 0)


def like(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """`zeros_like`, `new_full` and the like allocate only the piece."""
    op_log.mark(op)
    pattern = spec_of(args[0])
    device = kwargs.get("device") or pattern.device
    if device.type == "meta" or kwargs.get("layout") not in (None, torch.strided):
        return op(pattern.meta(), *args[1:], **(dict(kwargs) | {"device": device}))  # type: ignore[no-any-return]
    name, dtype = name_of(op), kwargs.get("dtype") or pattern.dtype
    if name == "new_empty_strided":
        shape, stride = args[1:3]
    elif name.startswith("new_"):
        shape, stride = args[1], strides.contiguous(torch.empty(args[1], device="meta").shape)
    else:
        shape, stride = pattern.shape, like_stride(pattern, kwargs.get("memory_format"))
    spec = following(pattern, shape, stride, dtype, world.device_type(device.type))
    fill = args[-1] if FILLS[name] is ... else FILLS[name]
    return wrap(spec.empty() if fill is None else spec.empty().fill_(fill), spec)


def like_stride(pattern: TensorSpec, memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format not in (None, torch.preserve_format):
        return torch.empty(pattern.shape, device="meta", memory_format=memory_format).stride()
    if strides.is_dense(pattern.shape, pattern.stride):
        return pattern.stride
    return torch.empty_like(pattern.meta()).stride()


def to_copy(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """A copy to another type of device keeps the ranks and the sbp. Any index means this rank's device."""
    tensor, device = args[0], kwargs.get("device")
    if device is None:
        return _on_same_device(op, tensor, kwargs)
    spec = spec_of(tensor)
    if device.type == "meta":
        op_log.mark(op)
        return op(spec.meta(), **kwargs)
    rest = {name: value for name, value in kwargs.items() if name != "device"}
    device_type = world.device_type(device.type)
    if device_type == spec.device.type:
        return _on_same_device(op, tensor, rest)
    op_log.mark(op)
    layout = spec.layout.on(device_type)
    moved = make_spec(
        spec.sharding._replace(layout=layout), spec.dtype, like_stride(spec, None), spec.lopsided
    )
    terms = unrounded_terms(tensor)
    piece = box(piece_of(tensor) if terms is None else terms, spec.layout, layout)
    result = wrap(moved.conform(piece), moved) if terms is None else wrap_rounded(piece, moved)
    is_done = rest.get("dtype") in (None, spec.dtype) and rest.get("memory_format") in (
        None,
        torch.preserve_format,
    )
    return result if is_done else compute(op, (result,), rest)


def _on_same_device(op: Op, tensor: GlobalTensor, kwargs: Kwargs) -> Any:
    result = compute(op, (tensor,), kwargs)
    if is_stored(tensor) and is_stored(result):
        note_cast(tensor, result)
    return result


def on_piece(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Ops about the memory that a piece lies in: pinning it, or tying it to a stream."""
    op_log.mark(op)
    tensor: GlobalTensor = args[0]
    result = op(piece_of(tensor), *args[1:], **kwargs)
    if not isinstance(result, Tensor):
        return result
    spec = spec_of(tensor).with_sharding(spec_of(tensor).sharding)
    return wrap(spec.conform(result), spec)

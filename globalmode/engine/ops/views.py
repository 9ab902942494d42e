"""Ops that make a view, or that change which memory a tensor looks at."""

from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, name_of, replaced
from globalmode.cache import Cache
from globalmode.engine import op_log
from globalmode.engine.ops.factories import following
from globalmode.tensor import strides
from globalmode.tensor.cache_keys import describe_into
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import base_spec_of, spec_of, view_of
from globalmode.tensor.pieces import expose_whole, mark_escaped
from globalmode.tensor.view_geometry import ViewGeometry, locate, with_samples_of
from globalmode.tensor.wrapping import rebind, wrap, wrap_view, wrap_whole

_GEOMETRIES: Cache[tuple[Any, ...], Any] = Cache()
_INTO_A_ROW = ("select", "squeeze", "squeeze_", "unbind")
"""What these leave of one row may be a batch of its own, as in `batches[i : i + 1].squeeze(0)`."""


def view(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run the op on a meta tensor for the view's strides and offset, and locate those among the pieces."""
    source = args[0]
    if not isinstance(source, GlobalTensor):  # the global tensor only lends its shape, or is a tangent
        return op(source, *replaced(args[1:], _shape_only), **kwargs)
    key: list[Any] = [op, view_of(source) or spec_of(source), *kwargs]
    describe_into(key, (*args[1:], *kwargs.values()), [], any_number=False)
    frozen = tuple(key)
    geometries = _GEOMETRIES.get(frozen)
    if geometries is None:
        with _torch.untraced():
            result = op(_meta(source), *replaced(args[1:], _shape_only), **kwargs)
        geometries = _GEOMETRIES.keep(frozen, replaced(result, lambda meta: _geometry(op, source, meta)))
    if type(geometries) is ViewGeometry:
        return wrap_view(source, geometries)
    return [wrap_view(source, geometry) for geometry in geometries]


def view_in_place(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """`t_`, `unsqueeze_` and the like."""
    op_log.mark(op)
    tensor = args[0]
    meta = _meta(tensor)
    op(meta, *args[1:], **kwargs)
    rebind(tensor, wrap_view(tensor, _geometry(op, tensor, meta)))
    return tensor  # type: ignore[no-any-return]


def resize_or_set(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """`resize_` and `set_`, which deal in raw memory: the tensors that they touch become broadcast."""
    op_log.mark(op)
    tensor: Tensor = args[0]
    if name_of(op).startswith("resize"):
        rest = replaced(args[1:], _shape_only)
        shape = rest[0].shape if isinstance(rest[0], Tensor) else torch.Size(rest[0])
        if shape == tensor.shape and kwargs.get("memory_format") is None:
            return tensor
    elif isinstance(tensor, GlobalTensor) and len(args) == 2 and isinstance(args[1], GlobalTensor):
        rebind(tensor, args[1])
        return tensor
    else:
        rest = replaced(args[1:], expose_whole, GlobalTensor)
    if not isinstance(tensor, GlobalTensor):
        return op(tensor, *rest, **kwargs)  # type: ignore[no-any-return]
    whole = wrap_whole(op(expose_whole(tensor).detach(), *rest, **kwargs), tensor.placement)
    assert isinstance(whole, GlobalTensor)
    mark_escaped(whole)
    rebind(tensor, whole)
    return tensor


def set_data(op: Op, args: Args, kwargs: Kwargs) -> None:
    """`tensor.data = value`, for a global tensor."""
    tensor, value = args
    source = value if isinstance(value, GlobalTensor) else wrap_whole(value, tensor.placement)
    if not isinstance(source, GlobalTensor):
        raise TypeError(f"a global tensor cannot take a {value.layout} tensor on {value.device} as its data.")
    if source is not value:
        mark_escaped(source)
    rebind(tensor, source)


def has_same_storage_size(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Forward-mode differentiation asks this, since a tangent has to lie in memory as its primal does."""
    return op(*map(_whole_meta, args))


def zeros_for_tangent(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Zeros with the second operand's strides, offset and size of storage."""
    op_log.mark(op)
    tangent, primal = args
    meta = op(_whole_meta(tangent), _whole_meta(primal), **kwargs)
    pattern = primal if isinstance(primal, GlobalTensor) else tangent
    size = meta.untyped_storage().nbytes() // meta.element_size()
    if size == meta.numel() and strides.is_dense(meta.shape, meta.stride()):
        spec = following(spec_of(pattern), meta.shape, meta.stride(), meta.dtype, tangent.device.type)
        return wrap(spec.empty().zero_(), spec)
    memory = wrap_whole(torch.zeros(size, dtype=meta.dtype, device=tangent.device), pattern.placement)
    assert isinstance(memory, GlobalTensor)
    return wrap_view(memory, _geometry(op, memory, meta))


def _whole_meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, GlobalTensor):
        return _meta(tensor)
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = torch.empty(size, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _meta(tensor: GlobalTensor) -> Tensor:
    spec, base, view = spec_of(tensor), base_spec_of(tensor), view_of(tensor)
    size = strides.span(base.shape, base.stride) * base.dtype.itemsize // spec.dtype.itemsize
    memory = torch.empty(size, dtype=spec.dtype, device="meta")
    meta = memory.as_strided(spec.shape, spec.stride, 0 if view is None else view.offset)
    return _torch.set_bits(meta, spec.bits)


def _geometry(op: Op, tensor: GlobalTensor, meta: Tensor) -> ViewGeometry:
    base = base_spec_of(tensor)
    bits = (meta.is_conj(), meta.is_neg())
    geometry = locate(base, tuple(meta.shape), meta.stride(), int(meta.storage_offset()), meta.dtype, bits)
    return with_samples_of(None if name_of(op) in _INTO_A_ROW else spec_of(tensor), geometry)

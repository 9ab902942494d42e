"""Ops that make a view, or that change which memory a tensor looks at."""

from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.dispatch import tape
from globalmode.dispatch.arguments import Args, Kwargs, describe_into, name_of, replaced
from globalmode.dispatch.cache import Cache
from globalmode.tensor import strides
from globalmode.tensor.base import GlobalTensor, rebind, wrap_view, wrap_whole
from globalmode.tensor.part import Part
from globalmode.tensor.window import Window, locate

_WINDOWS: Cache[tuple[Any, ...], Any] = Cache()


def view(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Let the op move the whole tensor's strides and offset about, and see where that leaves the pieces."""
    source = args[0]
    if not isinstance(source, GlobalTensor):  # the global tensor only lends its shape, or is a tangent
        return op(source, *replaced(args[1:], _shape_only), **kwargs)
    part = source._part
    key: list[Any] = [op, part.window or part.form, *kwargs]
    describe_into(key, (*args[1:], *kwargs.values()), [], any_number=False)
    frozen = tuple(key)
    windows = _WINDOWS.get(frozen)
    if windows is None:
        with _torch.untraced():
            result = op(_meta(part), *replaced(args[1:], _shape_only), **kwargs)
        windows = _WINDOWS.keep(frozen, replaced(result, lambda meta: _window(part, meta)))
    if type(windows) is Window:
        return wrap_view(part, windows)
    return [wrap_view(part, window) for window in windows]


def view_in_place(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """`t_`, `unsqueeze_` and the like."""
    tape.mark(op)
    tensor = args[0]
    meta = _meta(tensor._part)
    op(meta, *args[1:], **kwargs)
    rebind(tensor, wrap_view(tensor._part, _window(tensor._part, meta)))
    return tensor  # type: ignore[no-any-return]


def reseat(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """`resize_` and `set_`, which deal in raw memory: the tensors that they touch become broadcast."""
    tape.mark(op)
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
        rest = replaced(args[1:], lambda source: source._part.expose(), GlobalTensor)
    if not isinstance(tensor, GlobalTensor):
        return op(tensor, *rest, **kwargs)  # type: ignore[no-any-return]
    whole = wrap_whole(op(tensor._part.expose().detach(), *rest, **kwargs), tensor.placement)
    assert isinstance(whole, GlobalTensor)
    rebind(tensor, whole)
    return tensor


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _meta(part: Part) -> Tensor:
    form = part.form
    root = form if part.store is None else part.store.form
    size = strides.span(root.shape, root.stride) * root.dtype.itemsize // form.dtype.itemsize
    memory = torch.empty(size, dtype=form.dtype, device="meta")
    meta = memory.as_strided(form.shape, form.stride, 0 if part.window is None else part.window.offset)
    return _torch.set_bits(meta, form.bits)


def _window(part: Part, meta: Tensor) -> Window:
    root = part.form if part.store is None else part.store.form
    bits = (meta.is_conj(), meta.is_neg())
    return locate(root, tuple(meta.shape), meta.stride(), int(meta.storage_offset()), meta.dtype, bits)

"""Computing the terms of half-precision partial sums in float32.

One process adds in float32 and rounds the total. A rank's term may overflow, or lose all its digits, where
the total does not. So the op runs in float32, and its result keeps that term beside the rounded piece
(`tensor.half_terms`) for boxing to add.
"""

from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, operands, replaced
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.half_terms import HALVES, has_terms
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.wrapping import wrap

aten = torch.ops.aten

_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.nansum.default)
_PRODUCTS = {aten.mm.default: aten.mm.dtype, aten.bmm.default: aten.bmm.dtype}


def can_widen(op: Op, device_type: str, flops: int) -> bool:
    """A user's kernel may not take float32, and on an accelerator heavy work is much slower in it."""
    is_affordable = device_type == "cpu" or not flops or (device_type == "cuda" and op in _PRODUCTS)
    return op.namespace == "aten" and is_affordable


def rounded(tensor: Tensor) -> Tensor:
    """The total, as one process has it, if the tensor `has_terms`."""
    if not has_terms(tensor):
        return tensor
    assert isinstance(tensor, GlobalTensor)
    spec = spec_of(tensor).with_sharding(spec_of(tensor).sharding.summed())
    return wrap(spec.conform(piece_in(tensor, spec.sharding)), spec)


def in_float32(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op on pieces, with float32 results in place of half-precision ones."""
    first, dtype = operands(args)[0], kwargs.get("dtype")
    if op in _PRODUCTS and first.is_cuda:
        has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(first.device) >= (8, 0)
        return _PRODUCTS[op](*args, torch.float32) if has_kernel else op(*args)
    if op in _SUMS and dtype in (None, *HALVES):  # these widen as they read
        return op(first.to(dtype or first.dtype), *args[1:], **{**kwargs, "dtype": torch.float32})
    if dtype in HALVES:
        kwargs = {**kwargs, "dtype": torch.float32}
    return op(*replaced(list(args), _widened), **{name: replaced(v, _widened) for name, v in kwargs.items()})


def _widened(piece: Tensor) -> Tensor:
    return piece.float() if piece.dtype in HALVES else piece

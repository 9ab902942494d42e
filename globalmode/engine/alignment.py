"""CUDA's fused attention needs rows that start at multiples of 16 bytes.

torch pads a mask for that before it calls the op, and boxing packs the rows again.
"""

from functools import cache
from typing import Any

from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import Args, name_of

_BYTES = 16
_OPERANDS = frozenset(["query", "key", "value", "attn_bias", "bias", "out", "grad_out", "grad_out_"])
_OPS = frozenset(
    name
    for kind in ("efficient", "flash", "cudnn")
    for name in (
        f"_scaled_dot_product_{kind}_attention",
        f"_scaled_dot_product_{kind}_attention_backward",
        f"_{kind}_attention_forward",
        f"_{kind}_attention_backward",
    )
)


@cache
def is_needed(op: Op) -> bool:
    return name_of(op) in _OPS


def aligned(op: Op, args: Args) -> list[Any]:
    """The positional arguments, with padded copies of those tensors that the kernel would refuse."""
    names = [argument.name for argument in _torch.schema(op).arguments]
    return [_padded(v) if name in _OPERANDS and isinstance(v, Tensor) else v for name, v in zip(names, args)]


def _padded(tensor: Tensor) -> Tensor:
    step, width = _BYTES // tensor.element_size(), tensor.shape[-1]
    starts = (int(tensor.storage_offset()), *tensor.stride()[:-1])
    if tensor.stride(-1) == 1 and not any(start % step for start in starts):
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], width + -width % step)[..., :width].copy_(tensor)

"""Everything about a global tensor but its values."""

import math
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch

from globalmode import _torch
from globalmode.comm import world
from globalmode.errors import LayoutError
from globalmode.layouts import Layout, Placement
from globalmode.tensor import strides
from globalmode.tensor.sharding import Sharding

Bits = tuple[bool, bool]
"""Whether a tensor is lazily conjugated, and whether it is lazily negated."""

NO_BITS: Bits = (False, False)


class TensorSpec:
    """A sharding with the dtype and the strides that the tensor has in one process.

    Make one with `make_spec`, which interns them, so that caches can compare them by identity.

    `lopsided` marks a split that slicing left uneven: `x[:3]` of 8 rows on 2 ranks has 3 and 0. Heavy work
    may spread such samples evenly again. Its value is the number of rows in a sample, which is more than 1
    after flattening. It is 0 for any other split, which is kept however uneven it is.
    """

    __slots__ = (
        "__weakref__",
        "bits",
        "device",
        "dtype",
        "has_bits",
        "layout",
        "lopsided",
        "piece_shape",
        "piece_stride",
        "shape",
        "sharding",
        "stride",
    )

    def __init__(
        self, sharding: Sharding, dtype: torch.dtype, stride: strides.Ints, lopsided: int, bits: Bits
    ) -> None:
        self.sharding = sharding
        self.layout = layout = sharding.layout
        self.dtype = dtype
        self.stride = stride
        self.lopsided = lopsided
        self.bits = bits
        self.has_bits = bits != NO_BITS
        self.shape = torch.Size(layout.shape)
        self.device = world.local_device(layout.placement.type)
        self.piece_shape = layout.piece_shape(world.rank())
        inside = world.rank() in layout.placement
        self.piece_stride = strides.resized(layout.shape, stride, self.piece_shape) if inside else (1,)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_sharding(self, sharding: Sharding) -> "TensorSpec":
        """The spec of a copy in another sharding."""
        return make_spec(sharding, self.dtype, strides.dense(self.shape, self.stride))

    def empty(self) -> torch.Tensor:
        """An uninitialised piece."""
        return torch.empty_strided(self.piece_shape, self.piece_stride, dtype=self.dtype, device=self.device)

    def meta(self) -> torch.Tensor:
        """A meta tensor that looks like the whole."""
        whole = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
        return _torch.set_bits(whole, self.bits)

    def conform(self, piece: torch.Tensor) -> torch.Tensor:
        """The piece with its elements in the order of the whole, which views rely on."""
        if piece.shape != self.piece_shape or piece.dtype is not self.dtype:
            if 0 in self.shape and not piece.numel():  # a placeholder, on whose dtype fake kernels differ
                return self.empty()
            raise LayoutError(
                f"an op returned a piece {describe(piece.dtype, piece.shape)} where its layout rule implies "
                f"{describe(self.dtype, self.piece_shape)}, for a result of {self}. Correct the op's rule."
            )
        stride = piece.stride()
        if stride == self.piece_stride or 0 in self.piece_shape:
            return piece
        if strides.same_order(self.piece_shape, stride, self.piece_stride):
            # Kernels tell channels-last by all strides, also those of dimensions of size 1.
            return piece.as_strided(self.piece_shape, self.piece_stride)
        return self.empty().copy_(piece)

    def __reduce__(self) -> tuple[object, ...]:
        """Another rank works out its own piece and device."""
        return make_spec, (self.sharding, self.dtype, self.stride, self.lopsided, self.bits)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{self.layout}{', stored' * self.sharding.is_stored}"


_SPECS: WeakValueDictionary[tuple[object, ...], TensorSpec] = WeakValueDictionary()


def make_spec(
    sharding: Sharding,
    dtype: torch.dtype,
    stride: Sequence[int] | None = None,
    lopsided: int = 0,
    bits: Bits = NO_BITS,
) -> TensorSpec:
    """The one spec with these properties; contiguous unless `stride` says otherwise."""
    stride = strides.contiguous(sharding.layout.shape) if stride is None else tuple(stride)
    key = (sharding, dtype, stride, int(lopsided), bits)
    spec = _SPECS.get(key)
    if spec is None:
        spec = _SPECS[key] = TensorSpec(*key)
    return spec


def broadcast_spec(tensor: torch.Tensor, placement: Placement) -> TensorSpec:
    """A plain tensor, seen as broadcast over the ranks of `placement`."""
    layout = Layout.whole(placement.with_type(tensor.device.type), tensor.shape)
    return make_spec(
        Sharding(layout), tensor.dtype, tensor.stride(), bits=(tensor.is_conj(), tensor.is_neg())
    )


def spec_like(tensor: torch.Tensor, sharding: Sharding) -> TensorSpec:
    """The spec of a copy of a plain or global tensor in some sharding."""
    return make_spec(sharding, tensor.dtype, strides.dense(tensor.shape, tensor.stride()))


def can_be_global(tensor: torch.Tensor) -> bool:
    """Sparse, quantized, nested, meta and uninitialised tensors always stay plain.

    So do subclasses that have their own ops, such as torchao's weights, since they need not support slicing.
    """
    return not (
        torch.nn.parameter.is_lazy(tensor)
        or tensor.layout != torch.strided
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.is_nested
        or (_torch.has_own_dispatch(tensor) and not hasattr(tensor, "_shard"))
    )


def describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"

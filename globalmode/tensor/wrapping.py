"""Making global tensors out of pieces, and views out of global tensors."""

from typing import Any

import torch
from torch import Tensor, strided

from globalmode import _torch
from globalmode._torch import forbid_data_ptr, make_wrapper
from globalmode.boxing.memory import with_huge_pages
from globalmode.comm import world
from globalmode.layouts import Layout, Placement
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.resharding import reshard
from globalmode.tensor.shard import Shard
from globalmode.tensor.sharding import Sharding, everywhere
from globalmode.tensor.spec import TensorSpec, broadcast_spec, can_be_global, make_spec, spec_like
from globalmode.tensor.view_geometry import ViewGeometry


def wrap(piece: Tensor, spec: TensorSpec) -> GlobalTensor:
    """A global tensor that owns `piece`, which has the spec's piece shape and order in memory."""
    return _wrapper(Shard(piece, spec), spec, 0)


def _wrapper(shard: Shard, spec: TensorSpec, offset: int) -> GlobalTensor:
    # Every op ends here. torch parses arguments by position, and None for a zero offset, more quickly.
    tensor: GlobalTensor = make_wrapper(
        GlobalTensor, spec.layout.shape, spec.stride, offset or None, None, spec.dtype, strided, spec.device
    )
    forbid_data_ptr(tensor)
    tensor._shard = shard
    if spec.has_bits:
        _torch.set_bits(tensor, spec.bits)
    return tensor


def wrap_whole(whole: Tensor, placement: Placement) -> Tensor:
    """A plain tensor that all ranks hold, as a broadcast one that shares its memory, if it can be global."""
    if not can_be_global(whole):
        return whole
    spec = broadcast_spec(whole, placement)
    return wrap(whole.detach() if world.rank() in placement else spec.empty(), spec)


def wrap_users_piece(piece: Tensor, layout: Layout) -> GlobalTensor:
    """A global tensor made of a piece that the user goes on holding. It is shared if it is contiguous."""
    spec = make_spec(Sharding(layout), piece.dtype)
    is_inside = world.rank() in layout.placement
    result = wrap(owned(piece.detach().to(spec.device), spec, None) if is_inside else spec.empty(), spec)
    storage = result._shard.shared_storage()
    storage.has_escaped = storage.keeps_no_copy = True
    return result


def wrap_mirror(plain: Tensor, sharding: Sharding) -> GlobalTensor:
    """A global tensor that stands for a plain one: a write to either reaches the other."""
    plain, layout = plain.detach(), sharding.layout
    whole = everywhere(plain.device.type, layout.shape)
    if sharding == whole:
        bits = (plain.is_conj(), plain.is_neg())
        result = wrap(plain, make_spec(sharding, plain.dtype, plain.stride(), bits=bits))
    else:
        spec = spec_like(plain, sharding)
        # Whether a piece is a slice of the plain tensor must not depend on the rank.
        outermost = max(
            range(plain.ndim), key=lambda dim: (layout.shape[dim] > 1, spec.stride[dim]), default=0
        )
        is_slice = spec.stride == plain.stride() and not layout.is_partial and set(layout.cuts) <= {outermost}
        region = layout.region(world.rank())
        if is_slice and region is not None and not (plain.is_conj() or plain.is_neg()):
            piece = plain[tuple(slice(*bounds) for bounds in region)]
        else:
            piece = owned(reshard(plain.detach(), whole, sharding), spec, plain)
        result = wrap(piece, spec)
        storage = result._shard.shared_storage()
        storage.mirror, storage.seen = plain, _torch.version(plain)
        storage.watch(not is_slice)
    result._shard.shared_storage().has_escaped = True
    return result


def wrap_view(source: GlobalTensor, geometry: ViewGeometry) -> GlobalTensor:
    """A view for `__torch_dispatch__` to return. Autograd then ties it to its source."""
    base = source._shard
    shard = base.new_view(geometry)
    if shard.is_inference == base.is_inference:
        return _wrapper(shard, geometry.spec, geometry.offset)
    with torch.inference_mode(base.is_inference):  # a view is an inference tensor only if its base is
        shard.is_inference = base.is_inference
        return _wrapper(shard, geometry.spec, geometry.offset)


def wrap_alias(source: GlobalTensor, geometry: ViewGeometry) -> GlobalTensor:
    """A view made above autograd, which therefore has to be given the version counter of its source."""
    view = wrap_view(source, geometry)
    if source._shard.is_inference:
        return view
    alias: GlobalTensor = _torch.with_version_of(source, view)
    alias._shard = view._shard
    return alias


def wrap_deep_copy(tensor: GlobalTensor, memo: dict[Any, Any]) -> GlobalTensor:
    """A copy of the values. Tensors that share a storage get copies that share one, through `memo`."""
    return wrap_shard(tensor._shard.copied(memo))


def wrap_shard(shard: Shard) -> GlobalTensor:
    return _wrapper(shard, shard.spec, 0 if shard.view is None else shard.view.offset)


def as_base(tensor: GlobalTensor) -> GlobalTensor:
    """The value as a dense base, for reading only. It shares the tensor's memory where that is dense."""
    shard = tensor._shard
    if shard.view is None and shard.piece is not None:
        return tensor
    piece, old = shard.read(), shard.spec
    spec = make_spec(old.sharding, old.dtype, strides.dense(old.shape, old.stride), old.lopsided)
    return wrap(owned(piece, spec, None), spec)


def rebind(tensor: GlobalTensor, other: GlobalTensor) -> None:
    """Make `tensor` a second name for the memory, shape and layout of `other`; its autograd state stays."""
    with _torch.no_torch_function():
        alias = wrap_view(other, other._shard.full_geometry())
        _torch.data_property.__set__(tensor, alias)
    tensor._shard = alias._shard


def owned(piece: Tensor, spec: TensorSpec, source: Tensor | None) -> Tensor:
    """`piece` in the spec's order, copied if it shares memory with `source`."""
    shares = source is not None and piece.untyped_storage() is source.untyped_storage()
    if shares or piece.is_conj() or piece.is_neg():
        return with_huge_pages(spec.empty()).copy_(piece)
    return spec.conform(piece)

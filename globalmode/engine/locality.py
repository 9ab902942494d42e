"""Whether a call that the engine has just made comes to the same function on each rank's pieces.

The layouts are the engine's choice, and so is whether anything was sent. What is left to know is whether the
function's other arguments mean the same for a piece as for the whole. If in doubt the answer is no, and the
call goes through the router each time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from globalmode.arguments import name_of, operands, substituted
from globalmode.comm import world
from globalmode.engine.op_log import LoggedOp
from globalmode.function_traits import Traits, words
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, split
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_direct, is_stored, spec_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.wrapping import wrap

# Their operands line up with the result from the last dimension, once the last two are left aside.
_BATCHED = words("matmul rmatmul scaled_dot_product_attention")
_LIKE = words("zeros_like ones_like full_like")
_RESHAPES = words("view reshape view_as reshape_as flatten unflatten squeeze")
_WITHOUT_SIZES = words(
    """transpose swapaxes permute movedim t T mT unsqueeze contiguous clone detach data to type type_as float
    double half bfloat16 long int bool repeat repeat_interleave tile normalize var std norm linalg_norm glu
    instance_norm multi_head_attention_forward view_as_real view_as_complex real imag pixel_shuffle
    pixel_unshuffle max_pool1d avg_pool1d max_pool3d avg_pool3d cosine_similarity"""
)
# The position of the dimension that each of these cuts or removes.
_ALONG = dict.fromkeys(words("select narrow unbind squeeze unflatten"), 1)
_ALONG |= dict.fromkeys(words("chunk split split_with_sizes tensor_split"), 2)


class Made(NamedTuple):
    """A call, and what the engine made of it. `args` may hold symbols."""

    func: Any
    traits: Traits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Sequence[Tensor]  # or the tensor that it wrote to
    log: Sequence[LoggedOp]


class Local(NamedTuple):
    """The call to make on pieces, and the whole operands, by position, of which it needs a slice."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    slices: dict[int, Sharding]


def reshape(tensor: Tensor, sizes: list[int]) -> Tensor:
    """Stands for any function that only changes a split tensor's shape. `sizes` are the whole result's."""
    return tensor.reshape(sizes)


MAY_NOT_COPY = ("reshape", "reshape_as", "flatten", "contiguous", "to")
"""For a piece of one row these may return their operand's memory, where they would copy the whole."""


def copied(result: Tensor, source: Tensor) -> Tensor:
    return result.clone() if result.untyped_storage() is source.untyped_storage() else result


def has_piece(tensor: Tensor) -> bool:
    return not isinstance(tensor, GlobalTensor) or (is_direct(tensor) and not tensor.global_layout.is_partial)


def on_pieces(call: Made, is_dynamic: bool) -> Local | None:
    tensors = operands(call.args, call.kwargs)
    spread = [tensor for tensor in (*tensors, *call.results) if isinstance(tensor, GlobalTensor)]
    as_it_is = Local(call.func, call.args, call.kwargs, {})
    if not all(map(has_piece, spread)) or len({tensor.placement for tensor in spread}) > 1:
        return None
    if any(map(is_stored, spread)):
        return None
    if not any(isinstance(tensor, GlobalTensor) for tensor in tensors):
        return None if spread else as_it_is
    if _names_another_device(call):
        return None
    if (
        all(t.global_layout.is_broadcast for t in spread)
        and len(spread[0].placement.flat) == world.world_size()
    ):
        return as_it_is
    if not call.results or not all(isinstance(result, GlobalTensor) for result in call.results):
        return None
    name = call.traits.bare_name
    if name in _LIKE:
        return as_it_is if _cuts(call.results[0]) == _cuts(tensors[0]) else None
    if not all(entry.decision is not None and entry.decision.is_local for entry in call.log):
        return None
    if name in _RESHAPES:
        return _reshaped(call, is_dynamic)
    if name in ("expand", "expand_as"):
        return _expanded(call, is_dynamic)
    if name in _ALONG or name == "getitem":
        return as_it_is if not call.log and _spares_cuts(call) else None
    if call.traits.any_number or name in _BATCHED:
        slices = _lined_up(tensors, call.results[0], 2 * (name in _BATCHED))
        if slices is not None:
            return as_it_is._replace(slices=slices)
    if call.func is F.multi_head_attention_forward and (local := _with_padding_mask(call)) is not None:
        return local
    is_one_op = (
        len(call.log) == 1
        and not _takes_sizes(call.log[0])
        and name_of(call.log[0].op).strip("_") == _op_name(call)
    )
    is_known = (
        call.traits.is_piecewise or name in _WITHOUT_SIZES or (name == "setitem" and _spares_cuts(call))
    )
    if name == "repeat_interleave" and len(tensors) == 1:  # Its `output_size` is that of the whole.
        as_it_is = as_it_is._replace(kwargs={k: v for k, v in call.kwargs.items() if k != "output_size"})
    slices = _sliced_operands(tensors, call.log) if is_known or is_one_op else None
    return None if slices is None else as_it_is._replace(slices=slices)


def with_whole_weights(call: Made, is_dynamic: bool) -> Local | None:
    """`on_pieces`, for a call that is to be given its sharded weights whole."""
    tensors = operands(call.args, call.kwargs)
    if not call.traits.may_send or call.traits.writes_first or "out" in call.kwargs:
        return None
    stand_ins = [_as_broadcast(tensor) if is_stored(tensor) else tensor for tensor in tensors]
    args, kwargs = substituted(call.args, call.kwargs, stand_ins)
    on_slices = [entry for entry in call.log if any(map(is_stored, operands(entry.args, entry.kwargs or {})))]
    if any(name_of(entry.op) != "_to_copy" for entry in on_slices):  # It may write, as `max_norm` does.
        return None
    log = [entry for entry in call.log if not any(entry is cast for cast in on_slices)]
    if any(entry.decision is None or entry.decision.written for entry in log):
        return None
    local = on_pieces(call._replace(args=tuple(args), kwargs=kwargs, log=log), is_dynamic)
    if local is None or local.func is not call.func or any(is_stored(tensors[at]) for at in local.slices):
        return None
    args, kwargs = substituted(local.args, local.kwargs, tensors)
    return local._replace(args=tuple(args), kwargs=kwargs)


def _as_broadcast(weight: GlobalTensor) -> GlobalTensor:
    spec = spec_of(weight).with_sharding(Sharding(Layout.whole(weight.placement, weight.shape)))
    return wrap(torch.empty(0, device="meta"), spec)


def _names_another_device(call: Made) -> bool:
    """For a global tensor, any GPU means this rank's own."""
    given: list[Any] = [call.kwargs.get("device"), *call.args[1:2] * (call.traits.bare_name == "to")]
    devices = {torch.device(value) for value in given if type(value) in (str, torch.device)}
    return int in map(type, given) or not devices <= {result.device for result in call.results}


def _op_name(call: Made) -> str:
    packet = getattr(call.func, "overloadpacket", call.func)
    return (
        str(packet).replace(".", "::").removeprefix("aten::")
        if hasattr(packet, "overloads")
        else call.traits.bare_name
    )


def _takes_sizes(entry: LoggedOp) -> bool:
    """Whether the engine had to change the op's arguments for a piece."""
    return entry.decision.strategy is not None and entry.decision.strategy.rule.resize is not None


def _sliced_operands(tensors: Sequence[Tensor], log: Sequence[LoggedOp]) -> dict[int, Sharding] | None:
    """The operands that the engine cut, unless it also cut something that was made from one."""
    slices = {}
    for entry in log:
        decision = entry.decision
        if _takes_sizes(entry) and any(set(_cuts(tensor)) - {0} for tensor in tensors):
            return None
        for operand, target in zip(operands(entry.args, entry.kwargs), decision.targets or ()):
            if target is not None:
                positions = [position for position, tensor in enumerate(tensors) if tensor is operand]
                if len(positions) != 1 or target.cycles > 1 or target.layout.is_partial:
                    return None
                slices[positions[0]] = target
    return slices


def _cuts(tensor: Tensor) -> dict[int, tuple[int, ...]]:
    return tensor.global_layout.cuts if isinstance(tensor, GlobalTensor) else {}


def _lined_up(tensors: Sequence[Tensor], result: Any, inner: int) -> dict[int, Sharding] | None:
    """The slices for operands that broadcast against each other, but for their last `inner` dimensions."""
    layout = result.global_layout
    if any(dim >= result.ndim - inner for dim in layout.cuts) or min(t.ndim for t in tensors) < inner:
        return None
    slices = {}
    for position, tensor in enumerate(tensors):
        shift = result.ndim - tensor.ndim
        dims = {d: d - shift for d in layout.cuts if d >= shift and tensor.shape[d - shift] != 1}
        if _cuts(tensor):
            if _cuts(tensor) != {dim - shift: extents for dim, extents in layout.cuts.items() if dim in dims}:
                return None
        elif dims:
            slices[position] = _following(tensor, layout, dims)
        if any(tensor.shape[own] != layout.shape[dim] for dim, own in dims.items()):  # grouped heads
            return None
    return None if slices and spec_of(result).sharding.cycles > 1 else slices


def _following(tensor: Tensor, layout: Layout, dims: dict[int, int]) -> Sharding:
    """The tensor cut as `layout` is. `dims` maps dimensions of the layout to the tensor's."""
    sbp = [split(dims[entry.dim]) if entry.dim in dims else broadcast for entry in layout.sbp]
    cuts = {own: layout.cuts[dim] for dim, own in dims.items() if tensor.shape[own] == layout.shape[dim]}
    return Sharding(Layout.of(layout.placement.with_type(tensor.device.type), sbp, tensor.shape, cuts))


def _with_padding_mask(call: Made) -> Local | None:
    """The engine cuts only what `MultiheadAttention` has made of a whole mask."""
    mask, others = call.kwargs.get("key_padding_mask"), call.kwargs.get("attn_mask")
    if mask is None or _cuts(mask) or (others is not None and others.ndim > 2):
        return None
    if list(_cuts(call.args[0])) != [1] or any(_cuts(t) != _cuts(call.args[0]) for t in call.args[1:3]):
        return None
    position = next(i for i, tensor in enumerate(operands(call.args, call.kwargs)) if tensor is mask)
    return Local(
        call.func, call.args, call.kwargs, {position: _following(mask, call.args[0].global_layout, {1: 0})}
    )


def _spares_cuts(call: Made) -> bool:
    """Whether indexing or chunking leaves every split dimension alone."""
    if not call.args:
        return False
    source, name = call.args[0], call.traits.bare_name
    if name in _ALONG:
        dim = call.args[_ALONG[name]] if len(call.args) > _ALONG[name] else call.kwargs.get("dim", 0)
        return type(dim) is int and dim % max(source.ndim, 1) not in _cuts(source)
    given = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
    index = [item for item in given if item is not None]
    if not all(item is ... or type(item) is slice or item.__class__ is int for item in index):
        return False
    at = next((position for position, item in enumerate(index) if item is ...), len(index))
    rest = index[at + 1 :]
    index = [*index[:at], *[slice(None)] * (source.ndim - at - len(rest)), *rest]
    return all(
        type(item := index[dim]) is slice and item.start is item.stop is item.step is None
        for dim in _cuts(source)
    )


def _sizes(call: Made) -> list[Any] | None:
    given = (*call.args[1:], *call.kwargs.values())
    sizes = list(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else list(given)
    return sizes if all(size.__class__ is int for size in sizes) else None


def _reshaped(call: Made, is_dynamic: bool) -> Local | None:
    source, result, name = next(iter(call.args), None), call.results[0], call.traits.bare_name
    if (
        not isinstance(source, GlobalTensor)
        or not isinstance(result, GlobalTensor)
        or source.dtype != result.dtype
    ):
        return None
    if not is_dynamic:
        return Local(reshape, (source, list(result.shape)), {}, {})
    if list(_cuts(source)) != [0] or list(_cuts(result)) != [0]:
        return None
    if name in ("view", "reshape"):
        return None if (sizes := _sizes(call)) is None else Local(reshape, (source, sizes), {}, {})
    is_safe = name == "flatten" or (name in _ALONG and _spares_cuts(call))
    return Local(call.func, call.args, call.kwargs, {}) if is_safe else None


def _expanded(call: Made, is_dynamic: bool) -> Local | None:
    source, result = call.args[0], call.results[0]
    sizes = _sizes(call) if is_dynamic else list(result.shape)
    added = result.ndim - source.ndim
    if sizes is None or _cuts(result) != {dim + added: extents for dim, extents in _cuts(source).items()}:
        return None
    return Local(
        Tensor.expand, (source, [-1 if d in _cuts(result) else n for d, n in enumerate(sizes)]), {}, {}
    )

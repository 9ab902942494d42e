"""The ranks on which an op runs.

The operands of common functions meet above autograd, in `dispatch/stages.py`. Those that reach the engine on
different ranks come from a rarer function, a backward pass, TorchScript or a compiled graph.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, name_of, operands, substituted, written
from globalmode.errors import LayoutError
from globalmode.layouts import Placement
from globalmode.tensor.cache_keys import Call
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_in
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.wrapping import owned, wrap

_TABLE_FIRST = frozenset(["embedding", "_embedding_bag", "_embedding_bag_forward_only", "index"])


class Apart(Exception):
    """An op's operands are on different ranks. The router then brings them `together`."""


def are_apart(tensors: Iterable[Tensor]) -> bool:
    placements = [tensor.placement for tensor in tensors if isinstance(tensor, GlobalTensor)]
    return not all(placement.same_ranks(placements[0]) for placement in placements)


def must_meet_first(call: Call, args: Args, kwargs: Kwargs) -> bool:
    """Whether the call's operands are apart, and can be brought together above autograd."""
    if not call.traits.may_send or call.is_transformed:
        return False
    # A tensor in a slice is no operand, and one in a named tuple cannot be replaced.
    listed = set(map(id, call.tensors))
    return are_apart(tensor for tensor in operands(args, kwargs) if id(tensor) in listed)


def shared_placement(tensors: Sequence[Tensor]) -> Placement:
    """The placement of the global operands. Its device type is that of the first."""
    if are_apart(tensors):
        raise Apart
    return next(tensor.placement for tensor in tensors if isinstance(tensor, GlobalTensor))


def together(op: Op, args: Args, kwargs: Kwargs) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with copies of the operands that are not on the ranks where the op is to run."""
    tensors = operands(args, kwargs)
    spread = {id(tensor): tensor for tensor in tensors if isinstance(tensor, GlobalTensor)}
    targets = [spread[id(tensors[at])] for at in written(op, args, kwargs) if id(tensors[at]) in spread]
    if are_apart(targets):
        raise LayoutError(
            f"{name_of(op)}() writes to tensors on different ranks.\n"
            + "".join(f"  {spec}\n" for spec in dict.fromkeys(map(spec_of, targets)))
            + "Make one call for each placement, or move them with .to_global(placement=...)."
        )
    # aten lists inputs and gradients first, and then the weights and saved tensors, which should stay.
    stayers = [tensor for tensor in spread.values() if tensor.ndim] or list(spread.values())
    home = (targets[0] if targets else stayers[0 if name_of(op) in _TABLE_FIRST else -1]).placement
    copies = {key: _on(tensor, home) for key, tensor in spread.items()}
    return substituted(args, kwargs, [copies.get(id(tensor), tensor) for tensor in tensors])


def _on(tensor: GlobalTensor, home: Placement) -> GlobalTensor:
    if tensor.placement.same_ranks(home):
        return tensor
    sharding = Sharding(tensor.global_layout.moved_to(home.with_type(tensor.placement.type)))
    spec = spec_of(tensor).with_sharding(sharding)
    return wrap(owned(piece_in(tensor, sharding), spec, None), spec)

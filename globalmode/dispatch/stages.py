"""Bringing a call's operands to the same ranks, so that a placed module takes its inputs from anywhere.

This happens above autograd, so each gradient goes back the way its tensor came. Only operands that the
call reads are sent: no write and no view ever lands in a copy.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import Args, Kwargs, operands, replaced
from globalmode.dispatch import redistribute
from globalmode.dispatch.placed_weights import is_weight
from globalmode.engine import commands
from globalmode.errors import LayoutError
from globalmode.function_traits import Traits, words
from globalmode.layouts import Placement
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of, write_state
from globalmode.tensor.sharding import Sharding, all_ranks

Copies = list[tuple[Tensor, GlobalTensor]]
"""Operands, each with what takes its place in the call."""

# After its input, each of these takes only weights, even if they are computed, as by `weight_norm`.
_LAYERS = words("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")


class _Sent(NamedTuple):
    """Where a tensor went last, so that it need not go again for each layer that reads it.

    The copy assumes that the tensor is unchanged, and needs a gradient as it did then; `state` tells both.
    """

    home: Placement
    copy: GlobalTensor | None
    state: object
    forgetter: object
    """A weak reference whose callback runs no Python, which a recording would take for the module's."""


_sent: dict[int, _Sent] = {}
"""By the id of each living tensor that has been sent."""

_latest_home: Placement | None = None
"""Where a tensor last had to go: the stage that the program has reached. It only settles ties."""


def meet(traits: Traits, args: Args, kwargs: Kwargs) -> Copies:
    """Send operands so that all are on the same ranks. Every rank must make the call."""
    with _torch.no_torch_function():
        spread = _global(operands(args, kwargs))
        if not traits.may_send or all(t.placement.same_ranks(spread[0].placement) for t in spread):
            return []
        if (home := fixed_home(traits, args, kwargs)) is not None:
            return send(spread, home, to_its_device=bool(traits.bare_name) and not traits.writes_first)
        return send(spread, cheapest_home(spread))


def with_copies(args: Args, kwargs: Kwargs, copies: Copies) -> tuple[list[Any], dict[str, Any]]:
    new = {id(tensor): copy for tensor, copy in copies}
    new_args, values = replaced([list(args), list(kwargs.values())], lambda t: new.get(id(t), t))
    return new_args, dict(zip(kwargs, values))


def fixed_home(traits: Traits, args: Args, kwargs: Kwargs) -> Placement | None:
    """The ranks of what the call may write to or make a view of, or else of its weights, if it has any."""
    name, tensors = traits.bare_name, operands(args, kwargs)
    pinned = operands([kwargs.get("out")])
    if traits.writes_first or name == "getitem":
        pinned += operands(args[:1] or [kwargs.get("input")])
    elif name in ("batch_norm", "instance_norm"):  # They update their statistics.
        pinned += operands(args[1:], {key: value for key, value in kwargs.items() if key != "input"})
    elif name.startswith("embedding"):  # `max_norm` rescales the table.
        pinned += [tensor for tensor in tensors if tensor.is_floating_point()][:1]
    if stayers := _global(pinned):
        if not all(tensor.placement.same_ranks(stayers[0].placement) for tensor in stayers):
            raise LayoutError(
                f"{traits.name}() may write to these tensors, so they have to be on the same ranks.\n"
                + "".join(f"  {spec_of(tensor)}\n" for tensor in stayers)
                + "Move them with .to_global(placement=...)."
            )
        return stayers[0].placement
    weights = _global(tensors[1:] if name in _LAYERS else []) or list(filter(is_weight, _global(tensors)))
    return max(weights, key=Tensor.numel).placement if weights else None


def cheapest_home(spread: Sequence[GlobalTensor]) -> Placement:
    """The ranks of one operand, to which the fewest bytes have to go. Single numbers meet on all ranks.

    A residual connection thus follows its branch, whose stage has been sent the input or is the latest.
    """
    if all(tensor.numel() == 1 for tensor in spread):
        return all_ranks(spread[0].placement.type)

    def is_there(tensor: GlobalTensor, home: Placement) -> bool:
        has_gone = id(tensor) in _sent and _sent[id(tensor)].home.same_ranks(home)
        return has_gone or tensor.placement.same_ranks(home) or _is_at_hand(tensor, home)

    def cost(home: Placement) -> tuple[int, bool]:
        return sum(spec_of(t).nbytes for t in spread if not is_there(t, home)), home != _latest_home

    return min(dict.fromkeys(tensor.placement for tensor in spread), key=cost)


def send(
    spread: Sequence[GlobalTensor],
    home: Placement,
    wanted: Mapping[int, Sharding] | None = None,
    *,
    to_its_device: bool = False,
) -> Copies:
    """Copies on `home` of those that are elsewhere. Each keeps its sbp, unless its id is in `wanted`."""
    copies: Copies = []
    numbers: dict[Any, list[GlobalTensor]] = defaultdict(list)
    for tensor in {id(t): t for t in spread if not t.placement.same_ranks(home)}.values():
        if not tensor.ndim and not _is_at_hand(tensor, home):
            numbers[spec_of(tensor), tensor.requires_grad].append(tensor)
            continue
        there = home if to_its_device and tensor.ndim else home.with_type(tensor.placement.type)
        layout = (wanted or {}).get(id(tensor), Sharding(tensor.global_layout.moved_to(there))).layout
        copies.append((tensor, _copy(tensor, Sharding(layout.on(there.type)))))
    for group in numbers.values():  # Such as a stage's gradient norms, which one message can carry.
        stacked: Any = torch.stack(list(group))
        layout = stacked.global_layout.moved_to(home.with_type(stacked.placement.type))
        copies += zip(group, redistribute.sent(stacked, Sharding(layout)).unbind())  # type: ignore[arg-type]
    return copies


def _copy(tensor: GlobalTensor, sharding: Sharding) -> GlobalTensor:
    global _latest_home
    home = sharding.layout.placement
    if _is_at_hand(tensor, home) or is_weight(tensor):  # Other ranks keep no copy of a weight.
        return redistribute.sent(tensor, sharding)
    _latest_home = home
    needs_grad, written = tensor.requires_grad and torch.is_grad_enabled(), write_state(tensor)
    state = written, needs_grad, tensor.is_leaf, torch.is_inference_mode_enabled()
    last = _sent.get(id(tensor))
    if last is not None and last.home == home and last.copy is not None:
        is_fresh = written is not None and last.state == state
        if all(commands.exchange(is_fresh)):  # One rank alone may have handed out its piece.
            return last.copy
    copy = redistribute.sent(tensor, sharding)
    # The copy of a leaf refers to it through the graph, and so would keep it alive for ever.
    kept = None if needs_grad and tensor.is_leaf else copy
    _sent[id(tensor)] = _Sent(home, kept, state, ref(tensor, partial(_sent.pop, id(tensor))))
    return copy


def _is_at_hand(tensor: GlobalTensor, home: Placement) -> bool:
    """Whether each rank of `home` holds the whole value already."""
    return tensor.global_layout.is_broadcast and all(rank in tensor.placement for rank in home.flat)


def _global(tensors: Sequence[Tensor]) -> list[GlobalTensor]:
    return [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]

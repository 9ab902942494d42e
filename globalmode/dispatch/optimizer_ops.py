"""Updating each stage's weights where they lie, and keeping their optimizer state there.

Fused optimizers and `GradScaler` give one op a list that may span several stages. It is taken apart by
placement.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from globalmode.arguments import Args, Kwargs
from globalmode.dispatch import redistribute
from globalmode.dispatch.placed_weights import is_on_some_ranks
from globalmode.engine import commands
from globalmode.layouts import Placement
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.spec import can_be_global


def _parts(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the tensors of each placement. Plain ones make a part of their own."""
    positions: dict[Placement | None, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions[tensor.placement if isinstance(tensor, GlobalTensor) else None].append(position)
    return list(positions.values())


def _step(func: Any, args: Args, kwargs: Kwargs) -> None:
    """Each list has one entry for each parameter, or is empty."""
    for part in _parts(args[0]):
        lists = [[arg[i] for i in part] if isinstance(arg, list | tuple) and arg else arg for arg in args]
        func(*lists, **kwargs)


def _unscale(func: Any, args: Args, kwargs: Kwargs) -> None:
    """Each stage raises a flag of its own. Writing to the plain one would gather all the gradients."""
    grads, found_inf, *rest = args
    for part in _parts(grads):
        flag = grads[part[0]].new_zeros((), dtype=torch.float32)
        func([grads[i] for i in part], flag, *rest, **kwargs)
        found_inf.masked_fill_(flag > 0, 1.0)


HANDLERS: dict[str, Callable[[Any, Args, Kwargs], None]] = {
    **dict.fromkeys(["_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"], _step),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}


@cache
def place_loaded_state() -> None:
    """State from a file is plain. Left so, every rank would hold it, and each step would gather for it."""
    original = torch.optim.Optimizer.load_state_dict

    @wraps(original)
    def load_state_dict(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if isinstance(weight, GlobalTensor) and is_on_some_ranks(weight):
                _place_like(weight, optimizer.state.get(weight, {}))

    torch.optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[assignment,method-assign]


def _place_like(weight: GlobalTensor, state: dict[str, Any]) -> None:
    for name, value in list(state.items()):
        is_dense = isinstance(value, Tensor) and can_be_global(value)
        if is_dense and name != "step" and (value.shape, value.device) == (weight.shape, weight.device):
            if not isinstance(value, GlobalTensor):
                commands.compare(value)
            state[name] = redistribute.resharded(value, spec_of(weight).sharding.summed())

"""Updating placed and sharded weights where they lie, and keeping their optimizer state there.

Fused optimizers and `GradScaler` give one op a list that may span several stages. It is taken apart by
placement.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from globalmode import _torch
from globalmode.arguments import Args, Kwargs
from globalmode.dispatch import redistribute
from globalmode.dispatch.placed_weights import saves_memory
from globalmode.engine import commands
from globalmode.function_traits import FUSED_STEPS, UNSCALE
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
    **dict.fromkeys(FUSED_STEPS, _step),
    UNSCALE: _unscale,
}


@cache
def keep_state_beside_weights() -> None:
    """State from a file, or from before a weight was placed or sharded, is plain.

    Left so, every rank would hold it, and each step would gather for it. Loaded state is cut before torch
    moves it to the weights' device, which may not have room for all of it.
    """
    original = Optimizer.load_state_dict

    @wraps(original)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if {"state", "param_groups"} <= state_dict.keys():
            saved = copy.copy(state_dict["state"])
            for key, weight in zip(_listed(state_dict["param_groups"]), _listed(optimizer.param_groups)):
                if key in saved:
                    saved[key] = saved[key] | _laid_out_like(weight, saved[key])
            state_dict = {**state_dict, "state": saved}
        original(optimizer, state_dict)
        _place_state(optimizer)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[assignment,method-assign]
    register_optimizer_step_pre_hook(_place_state)


def _listed(groups: Sequence[dict[str, Any]]) -> list[Any]:
    return [entry for group in groups for entry in group["params"]]


def _place_state(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for weight in _listed(optimizer.param_groups):
            if state := optimizer.state.get(weight):
                state.update(_laid_out_like(weight, state))


def _laid_out_like(weight: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    """New tensors for those of a weight's state that have its shape, but not its layout."""
    if not (isinstance(weight, GlobalTensor) and saves_memory(weight)):
        return {}
    wanted, result = spec_of(weight).sharding.summed(), dict[str, Tensor]()
    with _torch.no_torch_function(), torch.no_grad():
        for name, value in state.items():
            if isinstance(value, Tensor) and name != "step" and can_be_global(value):
                sharding = wanted._replace(layout=wanted.layout.on(value.device.type))
                has_layout = isinstance(value, GlobalTensor) and spec_of(value).sharding == sharding
                if value.shape == weight.shape and not has_layout:
                    if not isinstance(value, GlobalTensor):
                        commands.compare(value)
                    result[name] = redistribute.resharded(value, sharding)
    return result

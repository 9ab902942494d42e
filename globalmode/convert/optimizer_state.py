"""Keeping an optimizer's state beside a placed or sharded weight.

State from a file, or from before the weight was converted, is plain. Left so, every rank would hold it, and
each step would gather for it.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from globalmode import _torch
from globalmode.convert import in_place
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.dispatch.placed_weights import saves_memory
from globalmode.engine import commands
from globalmode.tensor.metadata import count_users, spec_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import can_be_global


@cache
def keep_beside_weights() -> None:
    original = Optimizer.load_state_dict

    @wraps(original)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """Cut the state before torch moves it to the weights' device, which may have no room for it."""
        if {"state", "param_groups"} <= state_dict.keys():
            saved = copy.copy(state_dict["state"])
            for key, weight in zip(_listed(state_dict["param_groups"]), _listed(optimizer.param_groups)):
                with _torch.no_torch_function(), torch.no_grad():
                    if cut := {name: _cut(*rest) for name, *rest in _misplaced(weight, saved.get(key))}:
                        saved[key] = saved[key] | cut
            state_dict = {**state_dict, "state": saved}
        original(optimizer, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[assignment,method-assign]
    register_optimizer_step_pre_hook(_place_state)


def _listed(groups: Sequence[dict[str, Any]]) -> list[Any]:
    return [entry for group in groups for entry in group["params"]]


def _place_state(optimizer: Optimizer, *_: Any) -> None:
    """Each tensor stays the same object, as the optimizer may hold it elsewhere too. A view stays whole."""
    if torch.compiler.is_compiling():
        return
    with _torch.no_torch_function(), torch.no_grad():
        for weight in _listed(optimizer.param_groups):
            state = optimizer.state.get(weight)
            for name, value, sharding in list(_misplaced(weight, state)):
                if value.is_leaf and count_users(value) == 1:
                    optimizer.state[weight][name] = in_place.become(value, _cut(value, sharding))[1]


def _misplaced(weight: Tensor, state: Any) -> Iterator[tuple[str, Any, Any]]:
    """The tensors of a weight's state that have its shape but not its layout, each with the one to have."""
    if not (isinstance(state, dict) and isinstance(weight, GlobalTensor) and saves_memory(weight)):
        return
    wanted = spec_of(weight).sharding.summed()
    for name, value in state.items():
        if not isinstance(value, Tensor) or name == "step" or value.shape != weight.shape:
            continue
        if can_be_global(value):
            sharding = wanted._replace(layout=wanted.layout.on(value.device.type))
            if not isinstance(value, GlobalTensor) or spec_of(value).sharding != sharding:
                yield name, value, sharding


def _cut(value: Tensor, sharding: Sharding) -> GlobalTensor:
    if not isinstance(value, GlobalTensor):
        commands.compare(value)
    return redistribute.resharded(value, sharding)

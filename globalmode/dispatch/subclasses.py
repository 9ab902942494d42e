"""Calls in which a global tensor meets another library's tensor subclass. These run whole."""

from typing import Any

from torch import Tensor

from globalmode.arguments import Args, Kwargs, operands, substituted
from globalmode.dispatch.flops import FLOP_COUNTERS
from globalmode.dispatch.redistribute import gathered
from globalmode.engine import commands
from globalmode.function_traits import Traits
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_foreign


def call_whole(func: Any, traits: Traits, args: Args, kwargs: Kwargs) -> Any:
    """Give the subclass the plain tensors that it would get in one process."""
    tensors = operands(args, kwargs)
    spread = {id(tensor): tensor for tensor in tensors if isinstance(tensor, GlobalTensor)}
    if any(not tensor.global_layout.is_broadcast for tensor in spread.values()):
        commands.report(fallback=f"{traits.name} of a {type(next(filter(is_foreign, tensors))).__name__}")
    wholes = {key: gathered(tensor) for key, tensor in spread.items()}
    new_args, new_kwargs = substituted(args, kwargs, [wholes.get(id(tensor), tensor) for tensor in tensors])
    result = func(*new_args, **new_kwargs)
    if commands.is_traced() and func in FLOP_COUNTERS:
        commands.report(flops=FLOP_COUNTERS[func](result, tensors))
    for target in operands([args[:1] if traits.writes_first else (), kwargs.get("out")]):
        if id(target) in spread:
            whole = wholes[id(target)]
            (target if target.shape == whole.shape else target.resize_(whole.shape)).copy_(whole)
            result = target if isinstance(result, Tensor) else result
    return result

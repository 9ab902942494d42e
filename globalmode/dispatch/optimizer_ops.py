"""Updating each stage's weights where they lie.

Fused optimizers and `GradScaler` give one op a list that may span several stages. It is taken apart by
placement.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode.arguments import Args, Kwargs
from globalmode.function_traits import FUSED_STEPS, UNSCALE
from globalmode.layouts import Placement
from globalmode.tensor.global_tensor import GlobalTensor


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

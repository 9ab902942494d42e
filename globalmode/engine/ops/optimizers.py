"""Fused optimizers and `GradScaler`'s op, which take lists of tensors and work element by element."""

from typing import Any

import torch
from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, replaced
from globalmode.comm import agreement, world
from globalmode.engine import op_log
from globalmode.engine.ops.by_rule import compute
from globalmode.layouts import Layout
from globalmode.sbp import partial_sum
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_direct, spec_of
from globalmode.tensor.pieces import mark_written, piece_of, whole_of
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import make_spec
from globalmode.tensor.wrapping import wrap


def fused_step(op: Op, args: Args, kwargs: Kwargs) -> None:
    """A split weight is updated piece by piece, if its gradient and its state are laid out as it is."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and arg]
    rows = [[tensor for tensor in row if tensor.ndim] for row in zip(*lists)]  # without the steps
    alike = [position for position, row in enumerate(rows) if _are_cut_alike(row)]

    def chosen(positions: list[int]) -> list[Any]:
        return [[arg[at] for at in positions] if any(arg is each for each in lists) else arg for arg in args]

    if others := sorted(set(range(len(rows))).difference(alike)):
        compute(op, chosen(others), kwargs)
    if not alike:
        return
    op_log.mark(op)
    pieces, named = replaced([chosen(alike), list(kwargs.values())], _own, GlobalTensor)
    held = [at for at, piece in enumerate(pieces[0]) if piece.numel()]
    pieces = [[arg[at] for at in held] if isinstance(arg, list) and arg else arg for arg in pieces]
    try:
        if held:
            op(*pieces, **dict(zip(kwargs, named)))
    except Exception as error:
        agreement.raise_everywhere(error)
    for tensor in (tensor for position in alike for tensor in rows[position]):
        mark_written(tensor)


def unscale(op: Op, args: Args, kwargs: Kwargs) -> None:
    """Each rank looks through its own pieces, and one sum tells all whether any has found an infinity."""
    grads, found_inf, inverse_scale = args
    split = [grad for grad in grads if _are_cut_alike([grad])]
    if others := [grad for grad in grads if not _are_cut_alike([grad])]:
        compute(op, (others, found_inf, inverse_scale), kwargs)
    if not split:
        return
    op_log.mark(op)
    placement, scale = split[0].placement, whole_of(inverse_scale)
    spec = make_spec(Sharding(Layout.of(placement, [partial_sum] * placement.ndim, ())), torch.float32)
    flag = spec.empty().zero_()
    if world.rank() in placement:
        op([piece_of(grad) for grad in split], flag, scale)
    for grad in split:
        mark_written(grad)
    found_inf.masked_fill_(whole_of(wrap(flag, spec)) > 0, 1.0)


def _are_cut_alike(tensors: list[Any]) -> bool:
    if not tensors or not all(isinstance(tensor, GlobalTensor) and is_direct(tensor) for tensor in tensors):
        return False
    first = spec_of(tensors[0])
    is_split = bool(first.layout.cuts) and not first.layout.is_partial
    return is_split and all(spec_of(tensor).sharding[:2] == first.sharding[:2] for tensor in tensors)


def _own(tensor: GlobalTensor) -> Tensor:
    return piece_of(tensor) if tensor.ndim else whole_of(tensor)

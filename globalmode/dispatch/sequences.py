"""What recurrent layers need before their ops reach the router."""

from typing import Any

from torch import Tensor

from globalmode._torch import Op
from globalmode.comm import tracing
from globalmode.dispatch import tape
from globalmode.dispatch.arguments import Args, Kwargs, operands, replaced
from globalmode.dispatch.whole import run_whole
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, split
from globalmode.tensor.base import GlobalTensor
from globalmode.tensor.crossings import borrowed
from globalmode.tensor.sharding import Sharding


def with_split_state(name: str, args: Args) -> Args:
    """Cut the first state as the input's batch is cut.

    torch adds the input's gates into the state's in place, so a whole state would gather every step's input.
    """
    is_cell = name.endswith("_cell")
    if len(args) < (2 if is_cell else 9) or not isinstance(args[0], GlobalTensor):
        return args
    layout, cycles = args[0]._part.form.sharding
    dim = 0 if is_cell or args[-1] else 1  # a layer's last argument is batch_first
    if len(layout.shape) != (2 if is_cell else 3) or dim not in layout.cuts:
        return args

    def cut(state: Tensor) -> Tensor:
        is_whole = not isinstance(state, GlobalTensor) or state.global_layout == Layout.whole(
            layout.placement, state.shape
        )
        fits = state.shape[-2:-1] == (layout.shape[dim],) and state.device == args[0].device
        if not is_whole or not fits:
            return state
        sbp = [split(state.ndim - 2) if entry.dim == dim else broadcast for entry in layout.sbp]
        target = Layout.of(layout.placement, sbp, state.shape, {state.ndim - 2: layout.cuts[dim]})
        return borrowed(state, Sharding(target, cycles))

    return (args[0], replaced(args[1], cut), *args[2:])


def pack(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`pack_padded_sequence`. The batch sizes stay plain, since backward reads them straight from memory."""
    tape.mark(op)
    if any(isinstance(t, GlobalTensor) and not t.global_layout.is_broadcast for t in operands(args, kwargs)):
        tracing.record_fallback(str(op))
    data, batch_sizes = run_whole(op, args, kwargs)
    return data, batch_sizes._part.whole()

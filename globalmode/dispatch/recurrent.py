"""What recurrent layers need before torch takes them apart into aten ops."""

from torch import Tensor

from globalmode.arguments import Args, replaced
from globalmode.dispatch.redistribute import borrowed
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, split
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.sharding import Sharding


def with_split_state(name: str, args: Args) -> Args:
    """Cut the first state as the input's batch is cut.

    torch adds the input's gates into the state's in place, so a whole state would gather every step's input.
    """
    is_cell = name.endswith("_cell")
    if len(args) < (2 if is_cell else 9) or not isinstance(args[0], GlobalTensor):
        return args
    layout, cycles, _ = spec_of(args[0]).sharding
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

"""The ranks on which an op runs."""

from collections.abc import Sequence

from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import name_of
from globalmode.errors import LayoutError
from globalmode.layouts import Placement
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of


def shared_placement(op: Op, tensors: Sequence[Tensor]) -> Placement:
    """The placement of the global operands. Its device type is that of the first."""
    spread = [(position, t) for position, t in enumerate(tensors) if isinstance(t, GlobalTensor)]
    first_position, first = spread[0]
    for position, other in spread[1:]:
        if not other.placement.same_ranks(first.placement):
            names = [
                a.name for a in _torch.schema(op).arguments if str(a.type) in ("Tensor", "Optional[Tensor]")
            ]
            if len(names) != len(tensors):
                names = [f"tensors[{i}]" for i in range(len(tensors))]
            one, two = ("input" if names[i] == "self" else names[i] for i in (first_position, position))
            sbp = "" if other.placement.ndim == first.placement.ndim else f", sbp={one}.sbp"
            raise LayoutError(
                f"{name_of(op)}() needs its operands on the same ranks.\n"
                f"  {one}: {spec_of(first)}\n"
                f"  {two}: {spec_of(other)}\n"
                f"Move one: {two}.to_global(placement={one}.placement{sbp})"
            )
    return first.placement

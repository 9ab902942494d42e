"""Which ops gather a sharded weight, and which run on its slices.

A weight's split says where it is stored, and nothing about how to share out work. So an op that applies it to
data gets the whole weight, and is laid out as if the weight were broadcast. An op that stays among weights,
as those of an optimizer do, runs on the slices, and its results are stored in turn.

All this is below autograd, which therefore saves the slices. The backward pass gathers them again.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.arguments import Args, Kwargs, operands, substituted
from globalmode.rules import Rule
from globalmode.tensor.gathering import gathered
from globalmode.tensor.spec import TensorSpec, make_spec


class NeedsWhole(Exception):
    """An op needs these operands gathered. The router then calls `with_whole`."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self.weights = weights


def to_gather(rule: Rule | None, specs: Sequence[TensorSpec], written: Sequence[int]) -> list[int]:
    """The positions of the stored operands that the op needs whole."""
    stored = [position for position, spec in enumerate(specs) if spec.sharding.is_stored]
    if not stored:
        return []
    if written:
        is_on_slices = not set(written).isdisjoint(stored)
    elif rule is not None and (rule.batch is not None or rule.flops):
        is_on_slices = False
    else:
        largest = max((specs[position] for position in stored), key=lambda spec: spec.shape.numel())
        is_on_slices = all(spec.sharding.is_stored or _goes_with(spec, largest) for spec in specs)
    return [] if is_on_slices else stored


def _goes_with(spec: TensorSpec, weight: TensorSpec) -> bool:
    """Whether an operand could be a weight's gradient, mask or scale. Only speed depends on it."""
    is_index = spec.shape.numel() > 1 and not (spec.dtype.is_floating_point or spec.shape == weight.shape)
    is_larger = len(spec.shape) > len(weight.shape) or spec.shape.numel() > weight.shape.numel()
    return not (spec.layout.cuts or is_index or is_larger)


def as_split(spec: TensorSpec) -> TensorSpec:
    """The spec of an ordinary tensor with the same pieces."""
    if not spec.sharding.is_stored:
        return spec
    return make_spec(spec.sharding.stored(False), spec.dtype, spec.stride, spec.lopsided, spec.bits)


def with_whole(weights: Sequence[Any], args: Args, kwargs: Kwargs) -> tuple[list[Any], dict[str, Any]]:
    wholes: dict[int, Tensor] = {key: gathered(w) for key, w in {id(w): w for w in weights}.items()}
    return substituted(args, kwargs, [wholes.get(id(tensor), tensor) for tensor in operands(args, kwargs)])

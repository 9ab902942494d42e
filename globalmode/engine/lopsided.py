"""Whether heavy work on a slice of a batch runs where the slice lies, or is spread over the ranks first."""

from collections.abc import Sequence

from globalmode.layouts import Layout, balanced
from globalmode.layouts.spreading import Way, decide
from globalmode.rules import Rule
from globalmode.sbp import split
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import TensorSpec, make_spec


def evened(extents: Sequence[int], rows_per_sample: int, parts: Sequence[int]) -> tuple[int, ...]:
    """The most even cut that falls between samples."""
    size = sum(extents)
    rows = 1 if size % rows_per_sample else rows_per_sample
    return tuple(samples * rows for samples in balanced(size // rows, *parts))


def cut_along_batch(rule: Rule, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """A tensor that lies on one rank counts as cut along any dimension. For heavy work, take the samples'."""
    batch, operands = rule.batch, list(zip(rule.inputs, specs))
    if batch is None or not all(batch in dims and is_on_one_rank(s) for dims, s in operands if s.layout.cuts):
        return list(specs)
    return [_recut(spec, dims.index(batch)) if spec.layout.cuts else spec for dims, spec in operands]


def is_on_one_rank(spec: TensorSpec) -> bool:
    cuts = list(spec.layout.cuts.values())
    return len(cuts) == 1 and 0 < max(cuts[0]) == sum(cuts[0]) and spec.sharding.cycles == 1


def _recut(spec: TensorSpec, dim: int) -> TensorSpec:
    layout = spec.layout
    ((old, extents),) = layout.cuts.items()
    if old == dim or len(extents) == 1:
        return spec
    size = layout.shape[dim]
    is_one_sample = layout.shape[old] > 1 and spec.lopsided in (0, layout.shape[old])
    sbp = [entry if entry.dim is None else split(dim) for entry in layout.sbp]
    recut = Layout.of(layout.placement, sbp, layout.shape, {dim: [size * bool(own) for own in extents]})
    return make_spec(Sharding(recut), spec.dtype, spec.stride, size if is_one_sample else 1, spec.bits)


def pays(rule: Rule, specs: Sequence[TensorSpec], extents: Sequence[int], even: Sequence[int]) -> bool:
    """Whether to move the samples of an op's operands from one cut to a more even one.

    An op with weights is a layer of a model, and all the layers after it gain by the same move. Any other op,
    such as one slice of an attention, has to save more time by itself than moving its operands takes.
    """
    is_layer = not rule.flops or any(rule.batch not in dims and len(dims) > 1 for dims in rule.inputs)
    present, better = max(extents) / sum(extents), max(even) / sum(extents)
    moved = [spec.nbytes * (present - better) for spec in specs if spec.layout.cuts]
    ways = [Way(present, slack=1), Way(better, collectives=len(moved), nbytes=sum(moved))]
    return decide(ways, None if is_layer else rule.flops, specs[0].device.type) is not ways[0]

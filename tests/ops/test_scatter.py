"""The scatter family in every layout, in place and not, with gradients."""

from itertools import product

import pytest
import torch

import globalmode as gm
from globalmode import sbp
from tests.harness import on_ranks
from tests.ops.compare import compare, spread

LAYOUTS = [sbp.broadcast, sbp.split(0), sbp.split(1), sbp.partial_sum]

SCATTERS = {
    "scatter": lambda op, dim, index, source: op(dim, index, source),
    "scatter scalar": lambda op, dim, index, source: op(dim, index, 2.5),
    "scatter_add": lambda op, dim, index, source: op(dim, index, source),
    "scatter_reduce sum": lambda op, dim, index, source: op(dim, index, source, "sum", include_self=False),
    "scatter_reduce mean": lambda op, dim, index, source: op(dim, index, source, "mean"),
    "scatter_reduce amax": lambda op, dim, index, source: op(dim, index, source, "amax"),
    "index_add": lambda op, dim, index, source: op(dim, index.select(1 - dim % 2, 0), source, alpha=-2),
    "index_copy": lambda op, dim, index, source: op(dim, index.select(1 - dim % 2, 0), source),
    "index_put": lambda op, dim, index, source: op(subscript(dim, index), source),
    "index_put accumulate": lambda op, dim, index, source: op(subscript(dim, index // 2), source, True),
}


def subscript(dim, index):
    others = torch.arange(index.shape[1 - dim % 2])
    return (others[:, None], index) if dim % 2 else (index, others)


def scatter(name, dim, in_place):
    def function(x, index, source):
        method = name.split()[0]
        if not in_place:
            return SCATTERS[name](getattr(x, method), dim, index, source)
        x = x.clone()
        assert SCATTERS[name](getattr(x, method + "_"), dim, index, source) is x
        return x

    return function


def operands(dim, shape=(5, 4), index_shape=None, source_shape=None):
    """The index has no repeats along `dim`, since which of them overwrites is unspecified."""
    index_shape = index_shape or [3 if at == dim % len(shape) else size for at, size in enumerate(shape)]
    index = torch.rand(shape).argsort(dim)[tuple(map(slice, index_shape))].contiguous()
    return torch.randn(shape).double(), index, torch.randn(source_shape or index_shape).double()


@on_ranks(2)
@pytest.mark.parametrize("name", SCATTERS)
@pytest.mark.parametrize(("dim", "in_place"), [(0, False), (-1, False), (-2, True), (1, True)])
def test_every_layout(name, dim, in_place):
    inputs = operands(dim)
    for layouts in product(LAYOUTS, LAYOUTS[:3], LAYOUTS):
        (result,), log = compare(scatter(name, dim, in_place), inputs, layouts)
        assert not log.fallbacks
        assert not in_place or result.sbp == layouts[:1] or layouts[0] == sbp.partial_sum


@on_ranks(3)
@pytest.mark.parametrize("dim", [0, -1])
def test_gather_in_every_layout(dim):
    for index_shape in [None, (2, 2), (1, 1)]:
        for layouts in product([None, *LAYOUTS], LAYOUTS):
            compare(
                lambda x, index: x.gather(dim, index), operands(dim, index_shape=index_shape)[:2], layouts
            )


@on_ranks(3)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("index_shape", "source_shape"), [((3, 2), (5, 4)), ((1, 2), (2, 2)), ((5, 2), (7, 3))]
)
def test_operands_of_different_sizes(index_shape, source_shape, in_place):
    inputs = operands(1, (5, 4), index_shape, source_shape)
    for name, layouts in product(["scatter", "scatter_add"], product(LAYOUTS[1:3], repeat=3)):
        function = scatter(name, 1, in_place)
        actual = function(*(spread(x, layout) for x, layout in zip(inputs, layouts)))
        torch.testing.assert_close(gm.gather(actual), function(*inputs))


@on_ranks(2)
def test_operands_cut_at_different_places():
    x, index, source = operands(1)
    uneven = gm.from_local(index[:1] if gm.rank() == 0 else index[1:], gm.placement("cpu"), sbp.split(0))
    result = spread(x, sbp.split(0)).scatter(1, uneven, spread(source, sbp.split(0)))
    assert result.sbp == (sbp.split(0),)
    torch.testing.assert_close(gm.gather(result), x.scatter(1, index, source))


@on_ranks(3)
@pytest.mark.parametrize("name", [name for name in SCATTERS if name.startswith("scatter")])
def test_only_other_dimensions_stay_split(name):
    for dim, split in product([0, 1, -1, -2], [0, 1]):
        inputs = [spread(x, sbp.split(split)) for x in operands(dim, (2, 4), (2, 4))]
        with gm.trace() as log:
            result = scatter(name, dim, False)(*inputs)
        if split == dim % 2:
            assert result.sbp != (sbp.split(split),)
        else:
            assert (result.sbp, log.collectives) == ((sbp.split(split),), [])


@on_ranks(3)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", SCATTERS)
def test_partial_sums_stay_partial_for_overwrite_and_add(name, in_place):
    x, index, source = operands(1)
    inputs = spread(x, sbp.partial_sum), spread(index, sbp.broadcast), spread(source, sbp.partial_sum)
    with gm.trace() as log:
        result = scatter(name, 1, in_place)(*inputs)
    is_linear = name.split()[-1] not in ("scalar", "mean", "amax")
    assert (result.sbp == (sbp.partial_sum,) and not log.collectives) == is_linear
    torch.testing.assert_close(gm.gather(result), scatter(name, 1, in_place)(x, index, source))

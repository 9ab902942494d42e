"""Methods, operators and transforms are traced in a block as they are outside it."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

from globalmode import sbp
from tests.compiling.support import all_compiled, block, given
from tests.core.support import same, spread
from tests.harness import on_ranks


def written_in_python(x):
    fixed = x.detach()
    return [
        x.unflatten(-1, (2, 4)),
        x.unflatten(dim=1, sizes=[-1, 2]),
        x.norm(p=1, dim=1),
        *x.split([3, 5], 1),
        *(row * len(x) for row in x),
        *(1 - x, 2 / x, x**2, 2**x, 3 // fixed, 3 % fixed, 1 << fixed.long().abs()),
        *(0.1 < x, 0.1 >= x),  # noqa: SIM300
    ]


def through_numpy(x):
    return [torch.from_numpy(2 - x.detach().numpy()[:, 1:] * 3)]


@on_ranks(2)
@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("function", [written_in_python, through_numpy])
def test_they_compile_to_one_graph_and_stay_split(function, way):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    expected = function(layer(x))
    with all_compiled(), block(way):
        got = torch.compile(lambda x: function(layer(x)), backend="aot_eager", fullgraph=True)(given(way, x))
    same(got, expected, rtol=1e-4, atol=1e-4)
    assert got[0].sbp == (sbp.split(0),)


@on_ranks(2)
def test_a_global_tensors_own_methods_break_the_graph():
    def function(x):
        y = (x + 1).to_global(sbp=sbp.broadcast)
        return (y * 2).to_local() + 1

    x = torch.randn(4, 3)
    with all_compiled():
        torch.testing.assert_close(torch.compile(function, backend="aot_eager")(spread(x)), 2 * x + 3)
    with all_compiled(), pytest.raises(Exception, match="to_local"):
        torch.compile(lambda x: x.to_local(), backend="aot_eager", fullgraph=True)(spread(x))


@on_ranks(2)
def test_indexing_by_a_global_tensor():
    def function(x):
        return x[x.argmax(0)], x.index_put([x.argmin(0)[:1]], torch.tensor(9.0))

    x = torch.randn(4, 8)
    with all_compiled():
        same(torch.compile(function, backend="aot_eager", fullgraph=True)(spread(x)), function(x))


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f, x: func.vmap(f, 1, 1)(x),
    "dual tensors": dual,
}


@on_ranks(2)
@pytest.mark.parametrize(("name", "way"), [*((name, "auto") for name in TRANSFORMS), ("grad", "explicit")])
def test_transforms_compile_in_a_block(name, way):
    layer, x = nn.Linear(8, 8), torch.randn(4, 3, 8)

    def function(x):
        return TRANSFORMS[name](lambda x: x + (layer(x.to("cpu")) + torch.ones(8)).tanh(), x)

    expected = function(x)
    with all_compiled(), block(way):
        got = torch.compile(function, backend="aot_eager", fullgraph=True)(given(way, x))
    same(got, expected, rtol=1e-4, atol=1e-5)
    assert got.sbp == (sbp.split(0),)

import pytest
import torch

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, partial, same, spread
from tests.harness import on_ranks

VIEWS = {
    "rows": lambda t: t[1:6],
    "row": lambda t: t[6],
    "element": lambda t: t[5, 2],
    "column": lambda t: t[:, 3],
    "strided": lambda t: t[::3, 1::2],
    "transposed": lambda t: t.t()[1:3],
    "chunk": lambda t: t.chunk(2)[1],
    "flat": lambda t: t.view(-1)[::7],
    "reshaped": lambda t: t.view(4, 14)[2:],
    "diagonal": lambda t: t.diagonal(-1),
    "unsqueezed": lambda t: t[None, 2:5, None],
    "unflattened": lambda t: t.unflatten(1, (2, 4)).permute(2, 0, 1)[1],
    "as_strided": lambda t: t.as_strided((3, 3), (9, 2), 4),
    "complex": lambda t: torch.view_as_complex(t.view(7, 4, 2)).conj().imag,
    "detached": lambda t: t.detach().data[2:4],
    "empty": lambda t: t[3:3],
}
LAYOUTS = {
    "rows": spread,
    "columns": lambda t: spread(t, sbp.split(1)),
    "broadcast": lambda t: spread(t, sbp.broadcast),
    "partial": partial,
    "two of the ranks": lambda t: gm.to_global(t, gm.placement("cpu", [2, 0]), sbp.split(0)),
}


def check_aliasing(convert, view):
    whole = torch.arange(56.0).view(7, 8)
    x = convert(whole)
    ours, theirs = view(x), view(whole)
    flat, plain_flat = x.view(-1), whole.view(-1)
    assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
    same(ours, theirs)
    for tensor in ours, theirs:
        tensor.mul_(2).clamp_(max=70)
    same(x, whole)
    same(flat, plain_flat)
    for tensor in x, whole:
        tensor.sub_(3)
    same(ours, theirs)


@on_ranks(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_writes_reach_the_base_and_its_other_views(layout, view):
    check_aliasing(LAYOUTS[layout], VIEWS[view])


@on_ranks(4)
@pytest.mark.parametrize("dims", [(0, 1), (1, 0), (0, 0), (1, 1)])
def test_views_alias_on_a_grid(dims):
    grid = gm.placement("cpu", [[0, 1], [2, 3]])
    for view in VIEWS.values():
        check_aliasing(lambda t: gm.to_global(t, grid, tuple(map(sbp.split, dims))), view)


@on_ranks(2)
def test_flattening_uneven_rows_sends_nothing():
    x = spread(torch.randn(3, 77, 4))
    with gm.trace() as log:
        flat = x.view(-1, 4)
        back = (flat @ torch.eye(4)).view(3, 77, 4)
    assert not log.collectives and flat.sbp == back.sbp == (sbp.split(0),)
    assert len(flat.to_local()) == [154, 77][gm.rank()]


@on_ranks(2, 3)
def test_a_sequence_first_batch_stays_split_through_a_linear_layer():
    whole, layer = torch.randn(4, 5, 6), torch.nn.Linear(6, 2)
    x = spread(whole, sbp.split(1))
    with gm.trace() as log:
        y = layer(x)
    assert not log.collectives and y.to_local().shape == (4, own_rows(5), 2)
    same(y, layer(whole))
    pieces = gm.from_local(x.view(20, 6).to_local(), x.placement, sbp.split(0))
    same(pieces, whole.view(20, 6))


@on_ranks(4)
def test_reshapes_that_cross_the_cuts():
    whole = torch.arange(96.0).view(12, 8)
    same(spread(whole, sbp.split(1)).view(16, 6), whole.view(16, 6))
    whole = torch.randn(6, 256)
    same(spread(whole).flatten(), whole.flatten())


@on_ranks(2)
def test_a_slice_is_not_rebalanced_but_its_heavy_consumer_is():
    x = spread(torch.randn(8, 3))
    head = x[:4]
    assert len(head.to_local()) == [4, 0][gm.rank()]
    assert len((head @ torch.ones(3, 3)).to_local()) == 2


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("rows", [1, 3, 4])
def test_guidance_keeps_the_batch_split_and_sends_little(rows):
    def step(latents):
        doubled = torch.cat([latents] * 2)
        free, guided = (doubled @ weight).chunk(2)
        return doubled, latents - (free + 7.5 * (guided - free))

    whole, weight = torch.randn(rows * 1, 16), torch.randn(16, 16)
    x = spread(whole)
    with gm.trace() as log:
        doubled, result = step(x)
    assert len(doubled.to_local()) == own_rows(2 * rows) and len(result.to_local()) == own_rows(rows)
    assert log.bytes_sent <= 4 * -(-rows // gm.world_size()) * 16 * 4
    same(result, step(whole)[1])


@on_ranks(2)
@pytest.mark.parametrize("convert", [spread, partial])
def test_a_write_through_numpy_reaches_the_tensor_and_its_views(convert):
    x = convert(torch.zeros(4, 2))
    column = x[:, 0]
    array = x[1:].numpy()
    array[0] = 5
    assert column.tolist() == [0, 5, 0, 0]
    column += 1
    assert array[:, 0].tolist() == [6, 1, 1]


@on_ranks(2)
def test_a_write_through_the_piece_reaches_every_view():
    x = spread(torch.zeros(4, 3), sbp.split(1))
    crossing = x.view(3, 4)
    assert crossing.sum().item() == 0
    x.to_local().fill_(1)
    assert crossing.sum().item() == 12


@on_ranks(2)
@pytest.mark.parametrize("layout", [sbp.split(0), sbp.split(1), sbp.broadcast, sbp.partial_sum])
def test_moving_to_the_same_device_shares_memory_as_in_one_process(layout):
    plain = torch.zeros(3, 4)
    with global_mode(gm.placement("cpu"), layout):
        moved = plain.to("cpu")
    assert moved.sbp == (layout,)
    moved[1:] += 1
    assert plain.sum().item() == 8
    plain[0] = 2
    same(moved, plain)


@on_ranks(2)
def test_a_plain_tensor_stays_plain_when_written():
    whole = torch.randn(4, 2)
    x = spread(whole)
    buffer, weight, out = torch.empty(6, 2), torch.nn.Parameter(torch.zeros(1)), torch.empty(0)
    buffer[1:5] = x
    weight.data = x * 2
    torch.add(x, 1, out=out)
    assert all(map(is_plain, (buffer, weight, out)))
    same([buffer[1:5], weight.detach(), out], [whole, whole * 2, whole + 1])


@on_ranks(2)
def test_ops_that_change_a_tensor_s_shape_in_place():
    whole = torch.randn(3, 4)
    x = spread(whole)
    for tensor in x, whole:
        tensor.t_().unsqueeze_(0).squeeze_()
    assert x.sbp == (sbp.split(1),)
    same(x, whole)
    out = spread(torch.empty(0))
    assert torch.mul(x, 2, out=out) is out
    same(out, whole * 2)
    same(x.resize_(5), whole.resize_(5))
    x.data = torch.ones(2, dtype=torch.float64)
    same(x, torch.ones(2, dtype=torch.float64))


@on_ranks(2)
@pytest.mark.parametrize("view", ["rows", "row", "element", "flat", "diagonal", "transposed"])
def test_gradients_flow_through_writes_to_views(view):
    def gradient(convert):
        leaf = torch.arange(56.0).view(7, 8).requires_grad_()
        y = convert(leaf) * 0.1
        VIEWS[view](y).mul_(3).sin_()
        y.square().sum().backward()
        return leaf.grad

    same(gradient(spread), gradient(lambda t: t))


@on_ranks(2)
def test_a_weight_made_outside_inference_mode_is_transposed_inside_it():
    whole = torch.randn(4, 3)
    weight = spread(whole)
    with torch.inference_mode():
        for _ in range(2):
            transposed = weight.t()
            assert not transposed.is_inference()
            same(transposed @ weight, whole.t() @ whole)
        made_inside = weight * 2
    assert made_inside[1:].is_inference()

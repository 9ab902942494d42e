"""`.device`, `.to`, source ops and boxing between the host and a device."""

import copy
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.devices import on_devices
from tests.simulated_device import Copy, watch

LAYOUTS = [sbp.split(0), sbp.split(1), sbp.broadcast, sbp.partial_sum]


def own(x, dim=0):
    return x.tensor_split(gm.world_size(), dim)[gm.rank()]


def value_of(x):
    with global_mode(False):
        return gm.gather(x).detach().cpu()


@on_devices(2)
def test_to_keeps_a_tensor_global_and_changes_its_placements_type():
    whole = torch.randn(3, 4)
    x = gm.to_global(whole, gm.placement("cpu", [1, 0]), sbp.split(1))
    pattern = torch.ones((), device="sim")
    for move in (
        lambda: x.to("sim"),
        lambda: x.to(device="sim:0"),
        lambda: x.to(pattern),
        lambda: x.type_as(pattern),
    ):
        y = move()
        assert (y.placement, y.sbp) == (gm.placement("sim", [1, 0]), x.sbp)
        assert y.device == y.to_local().device == torch.device("sim", 0) and not y.is_cpu
        assert y.to(y.device) is y and y.to("sim") is y
        back = y.cpu()
        assert (back.placement, back.sbp, back.device) == (x.placement, x.sbp, torch.device("cpu"))
        assert torch.equal(value_of(back), whole)
    half = x.to("sim", torch.float16)
    assert half.to_local().dtype == torch.float16 and torch.equal(value_of(half), whole.half())


@on_devices(2)
@pytest.mark.parametrize("layout", [sbp.auto, sbp.split(0)], ids=str)
def test_any_index_means_this_ranks_device(layout):
    with global_mode(sbp=layout):
        for device in ("sim:5", torch.device("sim", 1), 3):
            tensors = (
                torch.ones(2).to(device),
                torch.ones(2, device=device),
                nn.Linear(2, 2).to(device).weight,
            )
            assert {tensor.device for tensor in tensors} == {torch.device("sim", 0)}


@on_devices(1, 2, 3)
def test_a_split_host_batch_reaches_the_device_as_pieces_through_pinned_memory():
    batch, ranks = torch.randn(7, 3, 8, 8), gm.placement("sim")
    on_host = gm.to_global(batch, gm.placement("cpu"), sbp.split(0))

    def in_block(move):
        with global_mode(ranks, sbp.split(0)):
            return move()

    for move in (
        lambda: on_host.to("sim"),
        lambda: on_host.to_global(placement=ranks),
        lambda: gm.to_global(batch, ranks, sbp.split(0)),
        lambda: in_block(lambda: batch.to("sim")),
        lambda: in_block(lambda: torch.from_numpy(batch.numpy()).to("sim", non_blocking=True)),
        lambda: in_block(lambda: torch.tensor(batch.numpy())),
        lambda: in_block(lambda: torch.tensor(batch.numpy(), device="sim")),
        lambda: in_block(lambda: torch.as_tensor(batch, device="sim")),
    ):
        with watch() as device:
            x = move()
        assert device.uploads == [Copy(own(batch).nbytes, is_pinned=True, is_blocking=False)]
        assert not device.syncs and not device.downloads
        assert (x.placement, x.sbp) == (ranks, (sbp.split(0),))
        assert torch.equal(x.to_local().cpu(), own(batch))


SOURCES = {
    "zeros": lambda **device: torch.zeros(5, 2, **device),
    "full": lambda **device: torch.full((5, 2), 3.5, **device),
    "arange": lambda **device: torch.arange(2, 17, 3, **device),
    "float_arange": lambda **device: torch.arange(0, 1, 0.125, **device),
    "linspace": lambda **device: torch.linspace(0, 1, 5, **device),
    "eye": lambda **device: torch.eye(5, **device),
    "tensor": lambda **device: torch.tensor([[1, 2], [3, 4], [5, 6]], **device),
    "randn": lambda **device: torch.randn(5, 2, **device),
    "randint": lambda **device: torch.randint(9, (5, 2), **device),
    "randperm": lambda **device: torch.randperm(7, **device),
}


@on_devices(2)
@pytest.mark.parametrize("layout", [sbp.split(0), sbp.broadcast, sbp.auto], ids=str)
@pytest.mark.parametrize("name", SOURCES)
def test_source_ops_end_on_the_right_device_with_one_processs_values(name, layout):
    for placed, asked in itertools.product(("cpu", "sim"), (None, "cpu", "sim")):
        options = {} if asked is None else {"device": asked}
        torch.manual_seed(3)
        expected = SOURCES[name](**options).cpu()
        states = torch.get_rng_state(), torch.sim.get_rng_state()
        torch.manual_seed(3)
        with global_mode(gm.placement(placed), layout), watch() as device:
            x = SOURCES[name](**options)
        assert x.device.type == (asked or placed)
        if layout != sbp.auto:
            assert (x.placement, x.sbp) == (gm.placement(asked or placed), (layout,))
            assert x.to_local().device == x.device
            assert not device.syncs
        assert torch.equal(value_of(x), expected)
        assert all(map(torch.equal, states, (torch.get_rng_state(), torch.sim.get_rng_state())))


@on_devices(2)
def test_without_a_placement_nothing_moves():
    with global_mode(), watch() as device:
        y = nn.Linear(3, 2)(torch.randn(4, 3))
    assert y.is_cpu and not device.uploads and not device.ops


@on_devices(2, 3)
def test_draws_on_the_device_are_one_processs():
    def draws(x):
        torch.manual_seed(5)
        drawn = [torch.randn_like(x), nn.functional.dropout(x, 0.5), x.clone().uniform_(), x.bernoulli()]
        return [*drawn, x.multinomial(1), torch.rand_like(x, device="cpu"), torch.rand(2, device="sim")]

    whole = torch.rand(5, 4).to("sim")
    expected = draws(whole)
    got = draws(gm.to_global(whole, gm.placement("sim"), sbp.split(0)))
    for one, other in zip(got, expected):
        assert one.device == other.device and torch.equal(value_of(one), other.cpu())


@on_devices(3)
@pytest.mark.parametrize("ranks", [([0, 1, 2], [0, 1, 2]), ([0, 1], [2, 1]), ([2], [0, 1])], ids=str)
@pytest.mark.parametrize("types", [("cpu", "sim"), ("sim", "cpu"), ("sim", "sim")], ids="-".join)
def test_boxing_between_device_types_keeps_values_and_gradients(types, ranks):
    source, target = map(gm.placement, types, ranks)
    for before, after in itertools.product(LAYOUTS, LAYOUTS):
        whole, weights = torch.randn(5, 2, requires_grad=True), torch.randn(5, 2).to(target.type)
        y = gm.to_global(whole, source, before).to_global(target, after)
        assert (y.placement, y.sbp, y.to_local().device.type) == (target, (after,), target.type)
        torch.testing.assert_close(value_of(y), whole)
        (y * weights).sum().backward()
        torch.testing.assert_close(whole.grad, weights.cpu())


@on_devices(2)
def test_device_types_mix_exactly_where_pytorch_allows():
    whole = torch.randn(4, 3)
    plain = whole.to("sim")
    x, host = (gm.to_global(whole, gm.placement(type), sbp.split(0)) for type in ("sim", "cpu"))
    index, mask = torch.tensor([3, 0, 1]), whole[:, 0] > 0
    for allowed in (
        lambda x, host: x * torch.tensor(2.0),
        lambda x, host: host.sum() * x,
        lambda x, host: host.max() - plain,
        lambda x, host: x[index],
        lambda x, host: x[:, index[1:]],
        lambda x, host: x[mask],
        lambda x, host: x[host[:, 0].argsort()],
        lambda x, host: plain[host[:, 0].argsort()],
        lambda x, host: x.masked_fill(x > 0, host.min()),
        lambda x, host: x.clone().copy_(host * 2),
        lambda x, host: host.clone().copy_(x * 2),
        lambda x, host: torch.zeros(4, 3).copy_(x),
        lambda x, host: x.clone().index_put_((index,), torch.tensor(7.0)),
        lambda x, host: x.new_ones(4, 2, device="cpu"),
        lambda x, host: torch.zeros_like(host, device="sim"),
    ):
        got, expected = allowed(x, host), allowed(plain, whole)
        assert got.device == expected.device
        if isinstance(got, gm.GlobalTensor):
            assert got.to_local().device == expected.device
        torch.testing.assert_close(value_of(got), expected.cpu())
    for refused in (
        lambda: x + host,
        lambda: x + whole,
        lambda: host @ plain.T,
        lambda: torch.cat([x, host]),
    ):
        with pytest.raises(RuntimeError, match="device"):
            refused()


@on_devices(2)
def test_mixing_devices_is_an_error_also_on_a_rank_without_rows():
    x = gm.to_global(torch.ones(1, 3), gm.placement("sim"), sbp.split(0))
    with pytest.raises(RuntimeError, match="device"):
        x + torch.ones(3)


@on_devices(2)
def test_reading_and_writing_a_device_tensor():
    whole = torch.arange(12.0).view(4, 3)
    x = gm.to_global(whole, gm.placement("sim"), sbp.split(0))
    assert x.tolist() == whole.tolist() and x[3, 1].item() == 10 and "11." in str(x)
    assert np.array_equal(x.cpu().numpy(), whole.numpy()) and np.array_equal(
        x.numpy(force=True), whole.numpy()
    )
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    twin, saved = copy.deepcopy(x), io.BytesIO()
    for tensor in (x, whole):
        tensor[1] = torch.tensor([7.0, 8, 9])
        tensor.diagonal().zero_()
        tensor.view(-1)[::5] += 1
    assert torch.equal(value_of(x), whole) and twin.sum().item() == 66
    torch.save(x.cpu(), saved)
    saved.seek(0)
    assert torch.equal(torch.load(saved), whole)


@on_devices(2)
def test_a_global_module_follows_to():
    module = gm.to_global(nn.Linear(4, 6), gm.placement("cpu"), sbp.split(0))
    x = torch.randn(3, 4)
    expected = value_of(module(x))
    module.to("sim")
    assert (module.weight.placement.type, module.weight.sbp) == ("sim", (sbp.split(0),))
    assert module.weight.device.type == module.weight.to_local().device.type == "sim"
    torch.testing.assert_close(value_of(module(x.to("sim"))), expected)


@on_devices(2)
def test_weights_that_differ_on_the_device_are_noticed():
    from globalmode.comm import agreement

    x = gm.to_global(torch.ones(4, 3), gm.placement("sim"), sbp.split(0))
    weight = torch.full((3, 3), 1.0 + gm.rank()).to("sim")
    with pytest.raises(gm.RankMismatchError):
        (x @ weight).tolist()
    agreement.reset()


@on_devices(2)
def test_broadcast_pieces_on_the_device_may_differ_by_rounding_only():
    piece = torch.randn(50)
    gm.from_local((piece * (1 + gm.rank() * 2e-7)).to("sim"), gm.placement("sim"), sbp.broadcast)
    with pytest.raises(gm.RankMismatchError, match="from_local"):
        gm.from_local((piece + gm.rank()).to("sim"), gm.placement("sim"), sbp.broadcast)


@on_devices(2)
def test_a_module_takes_its_gradients_and_an_unfinished_pass_to_the_device():
    layer, x = nn.Linear(2, 4), torch.ones(3, 2)
    layer(x).sum().backward()
    unfinished = layer(x).sum()
    gm.to_global(layer, gm.placement("sim"), sbp.split(0))
    unfinished.backward()
    assert layer.weight.grad.placement == gm.placement("sim")
    assert value_of(layer.weight.grad).tolist() == [[6, 6]] * 4


@on_devices(2)
def test_a_stage_on_a_device_takes_inputs_from_a_stage_on_the_host():
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    plain(x).sum().backward()
    for block in global_mode(), global_mode(False):
        placed = copy.deepcopy(plain)
        gm.to_global(placed[0], gm.placement("cpu", [0]))
        gm.to_global(placed[1], gm.placement("sim", [1]))
        with block:
            y = placed(x)
            y.sum().backward()
        assert y.placement == gm.placement("sim", [1])
        torch.testing.assert_close(value_of(y), plain(x))
        torch.testing.assert_close(value_of(placed[0].weight.grad), plain[0].weight.grad)

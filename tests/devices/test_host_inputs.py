"""Inputs that an op reads on the host, when its other inputs are on a device."""

import gc

import globalmode_kernels as gk
import pytest
import torch

import globalmode as gm
from globalmode import global_mode, sbp
from tests.devices import on_devices
from tests.kernels import cases
from tests.kernels.emulator import Emulator
from tests.simulated_device import capture, on_host, watch

received = []


@gm.op(rule="n _, n -> n _", host_inputs="factors")
def scale_rows(x, factors):
    if type(factors) is torch.Tensor and not factors.is_meta:
        received.append(factors)
    return torch.stack([row * factor for row, factor in zip(x, factors)]) if len(x) else x.clone()


def quiet(device):
    return not (device.uploads or device.downloads or device.syncs)


@on_devices(1)
def test_one_on_the_host_is_not_copied_and_causes_no_wait():
    x, factors = torch.ones(2, 3, device="sim"), torch.tensor([2.0, 3.0])
    with watch() as device:
        y = scale_rows(x, factors)
        z = gk.host_scalar_add(gk.host_scalar_add(y, torch.tensor([0.5])), 0.25)
    assert quiet(device)
    assert received[-1].data_ptr() == factors.data_ptr()
    assert z.device.type == "sim" and z.tolist() == [[2.75] * 3, [3.75] * 3]


@on_devices(1)
def test_one_on_the_device_is_copied_once_and_lives_until_backward():
    x, factors = torch.ones(2, 3, device="sim", requires_grad=True), torch.tensor([2.0, 3.0], device="sim")
    with watch() as device:
        y = scale_rows(x, factors)
    assert [copy.bytes for copy in device.downloads] == [8] and device.syncs == ["download"]
    assert received.pop().is_cpu
    factors.zero_()
    gc.collect()
    with watch() as device:
        y.sum().backward()
    assert quiet(device)
    assert x.grad.tolist() == [[2.0] * 3, [3.0] * 3]


@on_devices(1)
@pytest.mark.parametrize("home", ["cpu", "sim"])
def test_its_gradient_arrives_where_it_lives(home):
    x = torch.arange(6.0).view(2, 3).to("sim")
    factors, scalar, scale = (torch.ones(shape, device=home, requires_grad=True) for shape in ([2], [1], []))
    y = gk.host_scalar_add(scale_rows(x, factors), scalar)
    only_prediction = torch.tensor([0.0, 0, 1, 0, 0, 1, 0])
    gk.guided_step(x, x, y, scale, only_prediction).sum().backward()
    assert {leaf.grad.device.type for leaf in (factors, scalar, scale)} == {home}
    assert (factors.grad.tolist(), scalar.grad.tolist(), scale.grad.item()) == ([3, 12], [6], 6)


@on_devices(1)
def test_the_dispatchers_entry_moves_it_too():
    x, scalar = torch.ones(2, device="sim"), torch.tensor(2.0, device="sim")
    with watch() as device:
        y = torch.ops.globalmode_kernels.host_scalar_add(x, scalar)
    assert len(device.downloads) == 1 and y.tolist() == [3, 3]


@on_devices(1)
def test_compiled_code_copies_only_what_is_on_the_device():
    compiled = torch.compile(lambda x, s: gk.host_scalar_add(x, s), backend="aot_eager", fullgraph=True)
    x = torch.ones(2, device="sim")
    for home, copies in (("cpu", 0), ("sim", 1)):
        for value in (2.0, 3.0):
            scalar = torch.tensor(value, device=home)
            with watch() as device:
                y = compiled(x, scalar)
            assert len(device.downloads) == len(device.syncs) == copies
            assert y.tolist() == [1 + value] * 2
    on_cpu = torch.tensor(2.0)
    with capture(), pytest.raises(gm.GlobalModeError, match="CUDA graph"):
        compiled(x, on_cpu)


@on_devices(1)
def test_graph_capture_is_refused_only_for_ops_with_host_inputs():
    x = torch.ones(2, 4, device="sim")
    for scalar in (1.0, torch.tensor(1.0), torch.tensor(1.0, device="sim")):
        with (
            capture(),
            pytest.raises(gm.GlobalModeError, match=r"host_scalar_add\(\) reads scalar on the host"),
        ):
            gk.host_scalar_add(x, scalar)
    with capture():
        with pytest.raises(gm.GlobalModeError, match=r"reads guidance_scale and coefficients .* outside"):
            gk.guided_step(x, x, x, 7.5, cases.COEFFICIENTS)
        assert gk.geglu(x).shape == (2, 2)


@on_devices(2, 3)
@pytest.mark.parametrize("layout", [sbp.split(0), sbp.broadcast, sbp.partial_sum], ids=str)
@pytest.mark.parametrize("home", ["cpu", "sim"])
def test_a_global_one_arrives_on_the_host_as_the_rule_asks(home, layout):
    whole, factors = torch.randn(5, 64), torch.arange(1.0, 6, requires_grad=True)
    x = gm.to_global(whole, gm.placement("sim"), sbp.split(0))
    spread = gm.to_global(factors, gm.placement(home), layout)
    with watch() as device:
        y = scale_rows(x, spread)
    assert received[-1].is_cpu
    assert torch.equal(received[-1], factors.tensor_split(gm.world_size())[gm.rank()])
    assert not device.uploads
    assert [copy.bytes for copy in device.downloads] == [spread.to_local().nbytes] * (home == "sim")
    assert len(device.syncs) == len(device.downloads)
    assert (y.placement, y.sbp) == (x.placement, x.sbp)
    torch.testing.assert_close(gm.gather(y).cpu(), whole * factors[:, None])
    y.sum().backward()
    torch.testing.assert_close(factors.grad, whole.sum(1))


@on_devices(3)
def test_it_stays_on_the_ranks_of_its_placement():
    some = gm.placement("sim", [2, 0])
    x = gm.to_global(torch.ones(4, 2), some, sbp.split(0))
    y = gk.host_scalar_add(x, x.sum())
    assert (y.placement, y.sbp) == (some, x.sbp)
    assert y.tolist() == [[9, 9]] * 4


@on_devices(1, 2)
@pytest.mark.parametrize("layout", [sbp.auto, sbp.split(0)], ids=str)
@pytest.mark.parametrize("runs", ["kernel", "reference"])
def test_denoising_steps_never_wait_for_the_device(emulator_program, runs, layout):
    table = torch.stack([cases.COEFFICIENTS * (1 - step / 10) for step in range(4)])
    start, conv = torch.randn(4, 2, 4, 4), torch.nn.Conv2d(2, 4, 1).requires_grad_(False)
    expected = start
    for coefficients in table:
        expected = cases.stepped(expected, *conv(expected).chunk(2, 1), 7.5, coefficients)

    emulator = Emulator(emulator_program)
    emulator.host_view = on_host
    conv.to("sim")
    with emulator.serving("sim:0" if runs == "kernel" else "meta"), global_mode(gm.placement("sim"), layout):
        latents = start.to("sim")
        for step, coefficients in enumerate(table):
            emulator.launches.clear()
            with watch() as device:
                latents = gk.guided_step(latents, *conv(latents).chunk(2, 1), 7.5, coefficients)
            if step:  # The first also checks the kernel.
                assert quiet(device)
                assert len(emulator.launches) == (runs == "kernel")
                assert device.shapes("convolution") == [(4 // gm.world_size(), 2, 4, 4)]
    emulator.close()
    torch.testing.assert_close(gm.gather(latents).cpu(), expected, atol=1e-4, rtol=1e-4)

"""The other tests here mean something only if the device is as strict as a GPU."""

import copy

import pytest
import torch
from torch import nn

from tests.devices import on_devices
from tests.simulated_device import Copy, capture, watch


@on_devices(1)
def test_it_refuses_mixed_devices_where_cuda_does():
    host = torch.arange(6.0).view(2, 3)
    x = host.to("sim")
    assert type(x) is torch.Tensor
    for mixed in (
        lambda: x + host,
        lambda: x + torch.ones(1),
        lambda: x @ host.T,
        lambda: torch.cat([x, host]),
        lambda: torch.tensor(1.0).add_(x.sum()),
        lambda: x.index_select(0, torch.tensor([0])),
        lambda: nn.functional.conv1d(x, torch.ones(1, 2, 1)),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device="sim", generator=torch.Generator())
    assert torch.equal((x * torch.tensor(2.0))[torch.tensor([1])].cpu(), 2 * host[1:])


@on_devices(1)
def test_it_counts_copies_and_waits():
    with watch() as device:
        x = torch.ones(4).to("sim")
        y = torch.ones(2).pin_memory().to("sim", non_blocking=True)
        z = (x.view(2, 2) @ y).relu_()
        assert device.syncs == ["upload"]
        assert z.sum().item() == 4
        z[z > 0].cpu()
    assert device.uploads == [Copy(16, False, True), Copy(8, True, False)]
    assert device.downloads == [Copy(8, False, True)]
    assert device.syncs == ["upload", "_local_scalar_dense", "index", "download"]
    with capture(), pytest.raises(RuntimeError, match="capturing"):
        x.cpu()


@on_devices(1)
def test_an_asynchronous_download_arrives_with_the_next_wait():
    early = torch.ones(3, device="sim").to("cpu", non_blocking=True)
    assert early.isnan().all()
    torch.sim.synchronize()
    assert early.tolist() == [1, 1, 1]


@on_devices(1)
def test_it_has_its_own_random_stream():
    on_device, on_host = torch.randn(5, device="sim").cpu(), torch.randn(5)
    torch.manual_seed(0)
    assert torch.equal(torch.randn(5), on_host)
    assert torch.equal(torch.randn(5, device="sim").cpu(), on_device)
    assert not torch.equal(on_device, on_host)


@on_devices(1)
def test_it_trains_as_the_cpu_does():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    moved = copy.deepcopy(copy.deepcopy(model).to("sim"))
    x, labels = torch.randn(5, 2, 4, 4), torch.tensor([0, 1, 2, 1, 0])
    for module, device in ((model, "cpu"), (moved, "sim")):
        nn.functional.cross_entropy(module(x.to(device)), labels.to(device)).backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    for got, expected in zip(moved.parameters(), model.parameters()):
        assert got.device.type == got.grad.device.type == "sim"
        torch.testing.assert_close(got.cpu(), expected)

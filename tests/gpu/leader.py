"""What a leader and a follower with GPUs must get right: `python -m tests.gpu.leader DEVICE STEPS`."""

import sys

import torch
from torch import nn

import globalmode as gm
from globalmode.comm import gpus


def script(device, steps):
    torch.manual_seed(0)
    layers = nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Tanh(), nn.Dropout(), nn.Linear(600, 600), nn.Tanh()
    net = nn.Sequential(*layers, nn.Linear(600, 1)).to(device)
    optimizer, results = torch.optim.SGD(net.parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        results.append(net(torch.randn(6, 4).to(device)).square().mean())
        results[-1].backward()
        optimizer.step()
    x = torch.randn(6, 4, device=device)
    with torch.no_grad():
        net.eval()
        for _ in range(6):
            net[4].weight.data.mul_(0.5)  # No version counter sees this.
            results.append(net(x))
        with gm.trace() as steady:
            results.append(net(x))
    return [result.detach().cpu() for result in results], steady


def items(device):
    torch.manual_seed(0)
    net, generator = nn.Linear(4, 600).to(device), torch.Generator().manual_seed(1)

    @torch.no_grad()
    def work(x):
        noise = torch.randn(4, device=device) + torch.randn(4, generator=generator).to(device)
        return net(x + noise), x.device.index or 0, gm.rank()

    results = gm.map(work, list(torch.randn(6, 4).to(device)), progress=False)
    assert {rank for *_, rank in results} >= set(range(1, gm.world_size()))
    assert device == "cpu" or all(index == rank % gpus.count() for _, index, rank in results)
    return [*(y.cpu() for y, *_ in results), torch.randn(2, device=device).cpu()]


if __name__ == "__main__":
    device, steps = sys.argv[1], int(sys.argv[2])
    expected, _ = script(device, steps)
    expected += items(device)
    with gm.start(2, device), gm.trace() as log:
        actual, steady = script(device, steps)
        actual += items(device)
    torch.testing.assert_close(gm.gather(actual), expected, rtol=1e-3, atol=1e-4)
    assert log.split_fraction == 1 and log.replays, log
    print("the values are right")
    assert steady.bytes_sent < 1000, steady
    print("the check passed")

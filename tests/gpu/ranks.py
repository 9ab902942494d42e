"""What two ranks with GPUs must get right. The simulated device runs this too, so it is itself tested."""

import copy
import gc
import itertools
import os
import sys
import warnings
from unittest import mock

import globalmode_kernels as gk
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.comm import transport
from globalmode.programs import budget
from globalmode.programs.replay import cuda_graphs
from tests.kernels import models
from tests.programs.support import WARM, Net, compare

LAYOUTS = [sbp.split(0), sbp.split(1), sbp.broadcast, sbp.partial_sum]


def check_boxing(device):
    everyone = gm.placement(device)
    pairs = [
        (everyone, everyone),
        (gm.placement(device, [1]), everyone),
        (everyone, gm.placement("cpu", [1, 0])),
    ]
    for (source, target), before, after in itertools.product(pairs, LAYOUTS, LAYOUTS):
        for dtype, rows in ((torch.float32, 5), (torch.bfloat16, 1), (torch.int16, 3)):
            whole = torch.arange(rows * 4).view(rows, 4).to(dtype)
            boxed = gm.to_global(whole, source, before).to_global(target, after)
            assert torch.equal(gm.gather(boxed).cpu(), whole), (source, target, before, after, dtype)


def check_draws(device):
    def draws():
        torch.manual_seed(1)
        x = torch.randn(5, 8, device=device)
        return [x, nn.functional.dropout(x, 0.5), torch.rand_like(x), torch.rand(3, device=device)]

    expected = draws()
    with global_mode(gm.placement(device), sbp.split(0)):
        got = draws()
    for one, other in zip(gm.gather(got), expected):
        torch.testing.assert_close(one.cpu(), other.cpu())


def check_training(device):
    torch.manual_seed(2)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5)).to(device)
    alone, images, labels = copy.deepcopy(model), torch.randn(5, 3, 4, 4), torch.randint(5, (5,))
    nn.functional.cross_entropy(alone(images.to(device)), labels.to(device)).backward()
    with global_mode(), gm.trace() as log:
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
    assert log.split_fraction > 0.9
    for got, expected in zip(model.parameters(), alone.parameters()):
        torch.testing.assert_close(got.grad.cpu(), expected.grad.cpu(), atol=1e-5, rtol=1e-4)


def check_programs(device):
    """Replayed with gradients, and without them."""

    def steps():
        net, results = Net().to(device), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(WARM + 2):
            net(torch.randn(5, 4).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                results.append(net(torch.randn(5, 4).to(device)).cpu())
        return results

    log = compare(steps)
    assert len(log.replays) == 6 and log.split_fraction > 0.9


def check_sharded_weights(device):
    """Gathered ahead and reduce-scattered, op by op and in a program."""

    def steps(shard):
        torch.manual_seed(0)
        net = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(50)))
        for layer in net:
            nn.init.orthogonal_(layer.weight)
        optimizer = torch.optim.SGD(shard(net).to(device).parameters(), lr=1e-3)
        for _ in range(WARM + 1):
            optimizer.zero_grad()
            net(torch.randn(5, 8).to(device))[:, 0].square().mean().backward()
            optimizer.step()
        return [tensor.cpu() for weight in net.parameters() for tensor in (weight, weight.grad)]

    expected = steps(lambda net: net)
    with global_mode(), gm.trace() as log:
        torch.testing.assert_close(gm.gather(steps(gm.shard_weights)), expected, atol=1e-4, rtol=1e-3)
    assert log.replays and any("ahead" in collective.detail for collective in log.collectives)


def check_cuda_graphs(device):
    gc.collect()  # A fused model that is collected later would put back the code that a guard has seen.
    model, args = models.built(models.unet, 4, device=device)

    def steps():
        return [models.output(model, [x * (1 + step / 10) for x in args]) for step in range(WARM + 2)]

    with (
        mock.patch.dict(os.environ, GLOBALMODE_CUDA_GRAPHS="1"),
        mock.patch.object(cuda_graphs, "capture", wraps=cuda_graphs.capture) as capture,
        torch.no_grad(),
    ):
        assert len(compare(steps, atol=1e-4, rtol=1e-4).replays) == 3
    assert capture.call_count == 1


def check_fused_pipeline(device):
    pipe = models.tiny_pipeline().to(device)
    expected = models.images_of(pipe, 3)
    with gk.fuse(pipe), global_mode(), gm.trace() as log:
        images = models.images_of(pipe, 3)
    np.testing.assert_allclose(images, expected, atol=1e-4, rtol=0)
    assert log.split_fraction > 0.9 and not log.fallbacks


def check_large_moves(device):
    """Uploads in chunks, and a gather on the host that is large enough to go over NCCL."""
    images = torch.randn(3, 3, 1024, 1024)
    x = gm.to_global(images, gm.placement(device), sbp.split(0))
    assert np.array_equal(x.cpu().permute(0, 2, 3, 1).numpy(), images.permute(0, 2, 3, 1).numpy())


def check_default_group(device):
    """It works for the script, and global mode goes on without it."""
    x = gm.to_global(torch.ones(2, 3), gm.placement(device), sbp.split(0))
    assert x.sum().item() == 6
    for group in None, dist.new_group():
        dist.all_reduce(x.to_local(), group=group)
    dist.barrier()
    dist.destroy_process_group()
    assert x.sum().item() == 24


CHECKS = [check_boxing, check_draws, check_training, check_programs, check_fused_pipeline, check_large_moves]
CHECKS += [check_sharded_weights]
ALL_CHECKS = {check.__name__: check for check in (*CHECKS, check_cuda_graphs, check_default_group)}

if __name__ == "__main__":
    warnings.simplefilter("error", gk.KernelWarning)
    torch.backends.cudnn.allow_tf32, budget.FREE_SECONDS = False, 600
    assert (transport.carries("cuda", "cuda") == "cuda") == (sys.argv[1] == "nccl")
    ALL_CHECKS[sys.argv[2]]("cuda")
    print("the check passed")

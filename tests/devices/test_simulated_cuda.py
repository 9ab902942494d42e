"""The tests on simulated GPUs mean something only if those are as strict as CUDA and NCCL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import globalmode as gm
from tests.devices import on_gpus
from tests.simulated_cuda import streams
from tests.simulated_cuda.runtime import machine


@on_gpus(2)
def test_the_current_device_belongs_to_a_thread_and_gpus_do_not_mix():
    with torch.cuda.device(3), ThreadPoolExecutor(1) as pool:
        here = torch.ones(2).to("cuda")
        there = pool.submit(lambda: torch.ones(2).to("cuda")).result()
    assert (str(here.device), str(there.device)) == ("cuda:3", "cuda:0")
    for other in there, torch.ones(2):
        with pytest.raises(RuntimeError, match="same device"):
            here + other
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        here.to("cuda:4")


@on_gpus(2)
def test_streams_must_be_ordered():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="races"):
        x + 1
    torch.cuda.current_stream().wait_stream(side)
    early = (x + 1).to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    assert early.isnan().all() and not done.query()
    done.synchronize()
    assert early.tolist() == [2, 2]
    with streams.capture():
        for refused in done.query, x.cpu, x.sum().item:
            with pytest.raises(RuntimeError, match="capturing"):
                refused()


@on_gpus(2)
def test_pinned_memory_is_rounded_up_kept_and_read_late():
    machine.pinned.clear()
    for _ in range(2):
        torch.zeros(600, dtype=torch.uint8).pin_memory().to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    reused = torch.zeros(1000, dtype=torch.uint8).pin_memory()
    assert [block.size for block in machine.pinned] == [1024, 1024]
    reused.to("cuda", non_blocking=True)
    reused += 1
    with pytest.raises(RuntimeError, match="still reading"):
        torch.cuda.synchronize()


@on_gpus(2)
def test_nccl_keeps_its_rules():
    group, peer = dist.new_group(backend="nccl"), 1 - gm.rank()
    x = torch.ones(2, 2, device=f"cuda:{gm.rank()}")
    for refused in x.cpu(), x[:, 0], x.short():
        with pytest.raises((ValueError, TypeError)):
            dist.all_reduce(refused, group=group)
    work = dist.all_reduce(x, group=group, async_op=True)
    with pytest.raises(RuntimeError, match="races"):
        x + 1
    work.wait()
    assert x.sum().item() == 8
    with torch.cuda.device(3), pytest.raises(RuntimeError, match="current device"):
        dist.isend(x, peer, group)
    with torch.cuda.device(x.device), pytest.raises(RuntimeError, match="outside a batch"):
        dist.isend(x, peer, group)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(x.to("cuda:0"), group=dist.new_group(backend="nccl"))

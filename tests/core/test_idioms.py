"""Under an explicit sbp, `.to()` and `.cpu()` leave generator states and offloaded weights plain."""

import accelerate
import pytest
import torch
from accelerate.utils import send_to_device
from diffusers import UNet2DModel
from diffusers.hooks import apply_group_offloading
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks

CPU = torch.device("cpu")


@on_ranks(2)
@pytest.mark.parametrize("layout", [sbp.split(0), sbp.broadcast], ids=str)
def test_a_generator_s_state_can_be_moved_and_restored(layout):
    state, expected = torch.get_rng_state(), torch.rand(3)
    with global_mode(sbp=layout):
        for moved in (
            state.cpu(),
            state.to("cpu", torch.uint8),
            send_to_device({"rng": state}, "cpu")["rng"],
            torch.tensor(state.tolist(), dtype=torch.uint8),
            torch.as_tensor(state.numpy()),
            spread({"rng": state if gm.rank() == 0 else torch.zeros_like(state)})["rng"],
        ):
            torch.set_rng_state(moved)
            with torch.random.fork_rng(devices=[]):
                same(torch.rand(3), expected)
            same(torch.rand(3), expected)
            same(torch.rand(3, generator=torch.Generator().set_state(moved)), expected)
        assert state[:100].cpu().sbp == (layout,)


@on_ranks(2)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_and_saving_on_the_host_replay_dropout(use_reentrant):
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 2))

    def gradients():
        torch.manual_seed(1)
        model.zero_grad()
        x = torch.randn(5, 4, requires_grad=True)
        with torch.autograd.graph.save_on_cpu():
            y = model(x)
        (y * checkpoint(model, x, use_reentrant=use_reentrant)).sum().backward()
        return x.grad, model[0].weight.grad, torch.get_rng_state()

    expected = gradients()
    with global_mode(sbp=sbp.split(0)):
        same(gradients(), expected)


def loaded(model, folder):
    torch.save(model.state_dict(), f"{folder}.bin")
    return accelerate.load_checkpoint_and_dispatch(model, f"{folder}.bin", device_map={"": "cpu"})


OFFLOADS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "loaded": loaded,
    "groups": lambda model, folder: apply_group_offloading(model, CPU, num_blocks_per_group=1),
    "groups on disk": lambda model, folder: apply_group_offloading(
        model, CPU, offload_type="leaf_level", offload_to_disk_path=folder
    ),
}


@on_ranks(2)
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_keeps_weights_whole_and_the_batch_split(offload, tmp_path):
    model = UNet2DModel(8, 1, 1, **TINY).eval().requires_grad_(False)
    x, steps = torch.randn(3, 1, 8, 8), torch.arange(3)
    expected = model(x, steps).sample
    with global_mode(sbp=sbp.split(0)):
        with gm.trace() as before:
            model(x.cpu(), steps.cpu())
        with gm.trace() as log:
            OFFLOADS[offload](model, str(tmp_path / str(gm.rank())))
            y = model(x.cpu(), steps.cpu()).sample
    assert len(log.collectives) == len(before.collectives) and len(y.to_local()) == own_rows(3)
    assert all(map(is_plain, model.parameters()))
    same(y, expected, atol=1e-4, rtol=1e-4)


TINY = {
    "block_out_channels": (8,),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
}


@on_ranks(2)
def test_a_converted_module_can_be_offloaded():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    expected = model(x)
    accelerate.cpu_offload(spread(model), CPU)
    for _ in range(2):
        same(model(spread(x)), expected)

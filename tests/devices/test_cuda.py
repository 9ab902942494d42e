"""What only ranks with GPUs do: NCCL, streams, pinned memory and graph capture."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.boxing import start_sum
from globalmode.boxing.device_copies import moved
from globalmode.comm import agreement, gpus, objects, world
from globalmode.comm.agreement import checksums
from globalmode.layouts import Layout
from globalmode.script import adapt
from tests.devices import on_gpus
from tests.gpu import ranks
from tests.simulated_cuda import streams
from tests.simulated_cuda.runtime import machine

MIB = 1 << 20


def on_own_gpu(whole, layout):
    return gm.to_global(whole, gm.placement("cuda"), layout)


def bytes_over_gloo():
    """Counts what this rank receives in long messages between hosts."""
    link, counts = world.link(), []
    transfer = link.transfer

    def counted(sends, receives):
        counts.extend(data.nbytes for _, data in receives)
        transfer(sends, receives)

    return mock.patch.object(link, "transfer", counted), counts


@on_gpus(2)
@pytest.mark.parametrize("check", [ranks.check_boxing, ranks.check_draws], ids=lambda check: check.__name__)
def test_the_checks_for_real_gpus(check):
    check("cuda")
    assert world.local_device("cuda") == torch.device("cuda", gm.rank())


@on_gpus(2, gpus=1)
def test_ranks_that_share_a_gpu_go_through_the_host():
    assert gm.gather(on_own_gpu(torch.arange(5), sbp.split(0))).tolist() == list(range(5))
    large = torch.randn(2, 2 * MIB)
    assert np.array_equal(on_own_gpu(large, sbp.split(0)).cpu().numpy(), large.numpy())
    assert world.link().nccl is None


@on_gpus(2, gpus=1)
def test_a_script_that_hides_gpus_from_its_ranks_is_warned():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with mock.patch.object(gpus, "_own", None), pytest.warns(UserWarning, match="2 ranks share 1 GPU"):
        assert world.local_device("cuda").index == 0


@on_gpus(2)
def test_nccl_does_not_connect_inside_a_capture():
    x = on_own_gpu(torch.ones(4), sbp.split(0))
    with mock.patch.object(world.link(), "nccl_is_open", False), streams.capture():  # noqa: SIM117
        with pytest.raises(gm.GlobalModeError, match="once before the capture"):
            gm.gather(x)
    assert gm.gather(x).tolist() == [1] * 4


@on_gpus(3)
def test_nccl_under_another_current_device_and_stream_without_waiting():
    x = gm.to_global(torch.arange(6.0), gm.placement("cuda", [0, 2]), sbp.split(0))
    flat = torch.ones(4, device=x.device)
    side = torch.cuda.Stream(x.device)
    side.wait_stream(torch.cuda.current_stream(x.device))
    streams.waits.clear()
    with torch.cuda.stream(side), torch.cuda.device(3):
        swapped = x.to_global(gm.placement("cuda", [2, 0]))  # Rank 1 has nothing to move.
        pending = start_sum(flat.mul_(2), Layout.of(gm.placement("cuda"), [sbp.partial_sum], (4,)))
        assert torch.cuda.current_device() == 3
    pending.wait()
    assert streams.waits == []
    assert flat.tolist() == [6] * 4
    with torch.cuda.stream(side):
        assert swapped.tolist() == list(range(6))


# Reading on the host


@on_gpus(3)
def test_images_that_were_downloaded_are_gathered_over_the_gpus_in_bounded_memory():
    images = torch.randn(4, 3, 1024, 1024)
    x = on_own_gpu(images, sbp.split(0)).cpu().permute(0, 2, 3, 1)
    x[0] += 1
    images[0] += 1
    machine.peak_bytes, before = 0, torch.cuda.memory_allocated()
    counting, counts = bytes_over_gloo()
    with counting, mock.patch("globalmode.comm.nccl.STAGING_BYTES", 4 * MIB):
        array = x.numpy()
    assert np.array_equal(array, images.permute(0, 2, 3, 1).numpy())
    assert sum(counts) == 0 and 0 < machine.peak_bytes - before <= 4 * MIB


@on_gpus(3)
@pytest.mark.parametrize("target", [sbp.split(1), sbp.broadcast], ids=str)
def test_any_large_step_between_hosts_keeps_its_values(target):
    whole = torch.randint(100, (5, 500_001), dtype=torch.int32)
    x = gm.to_global(whole, gm.placement("cpu", [2, 0]), sbp.partial_sum)
    on_own_gpu(torch.ones(3), sbp.split(0))
    with mock.patch("globalmode.comm.nccl.STAGING_BYTES", 3 * MIB):
        assert torch.equal(gm.gather(x.to_global(gm.placement("cpu", [0, 1]), target)), whole)


@on_gpus(3)
@pytest.mark.parametrize("hindrance", ["a full GPU", "a capture"])
def test_gloo_takes_over_if_one_rank_cannot_use_its_gpu(hindrance):
    whole = torch.randn(3, MIB)
    x = on_own_gpu(whole, sbp.split(0)).cpu()
    hindered = (
        streams.capture() if hindrance == "a capture" else mock.patch.object(machine, "memory_limit", 0)
    )
    counting, counts = bytes_over_gloo()
    with counting, hindered if gm.rank() == 1 else mock.MagicMock():
        assert torch.equal(gm.gather(x), whole)
    assert sum(counts) == 8 * MIB


# Uploads


@on_gpus(2)
def test_uploads_pin_a_bounded_amount_of_memory():
    machine.pinned.clear()
    large = torch.arange(129 * MIB // 4, dtype=torch.int32)
    assert torch.equal(moved(large, "cuda").cpu(), large)
    for _ in range(50):
        moved(large[: 3 * MIB // 4], "cuda")
    assert sum(block.size for block in machine.pinned) <= 72 * MIB


@on_gpus(2)
def test_a_batch_is_uploaded_without_waiting_and_may_be_overwritten_at_once():
    batch = torch.randn(2, 3, 1200, 1100).pin_memory()
    for piece in (
        batch,
        batch[:, 1:, ::2],
        batch.permute(0, 2, 3, 1),
        batch[0, 0, 0, 0],
        batch[:1].expand(2, -1, -1, -1),
    ):
        torch.cuda.synchronize()
        streams.waits.clear()
        expected, uploaded = piece.clone(), moved(piece, "cuda")
        batch += 1
        assert streams.waits == []
        assert torch.equal(uploaded.cpu(), expected) and uploaded.stride() == expected.stride()


@on_gpus(2)
def test_a_captured_upload_reads_the_users_own_pinned_memory():
    batch = torch.ones(8).pin_memory()
    moved(batch, "cuda")
    machine.pinned.clear()
    with streams.capture():
        uploaded = moved(batch, "cuda")
    assert uploaded.tolist() == [1] * 8 and not machine.pinned


# Comparing plain tensors


@on_gpus(2)
def test_a_large_weight_is_sketched_in_a_few_float32_kernels():
    weight = torch.randn(4096, 4096).bfloat16().to(world.local_device("cuda"))
    agreement.note_tensor(weight[:8], "the first large tensor")
    machine.launches.clear()
    agreement.note_tensor(weight, "the weight")
    assert len(machine.launches) <= 20
    assert torch.float64 not in {dtype for _, dtype in machine.launches}
    agreement.check()


@on_gpus(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_sketch_of_several_chunks_sees_their_order_and_the_last_element(dtype):
    same = (torch.randn(2 * MIB + 300_001) * 100).to(dtype)
    swapped, last = torch.cat([same[MIB : 2 * MIB], same[:MIB], same[2 * MIB :]]), same.clone()
    last[-1] += 100_000 if dtype.is_floating_point else 1
    with mock.patch.object(checksums, "_CHUNK", MIB):
        agreement.note_tensor(on_device := same.to(world.local_device("cuda")), "a tensor")
        agreement.check()
        assert torch.equal(on_device.cpu(), same)
        for other in swapped, last:
            agreement.note_tensor((other if gm.rank() else same).to(on_device.device), "a tensor")
            with pytest.raises(gm.RankMismatchError):
                agreement.check()


def convolved_in_tf32(x, weights, is_truncated):
    """Two algorithms that cuDNN may pick: one cuts its operands to 10 bits of mantissa, one does not."""
    for weight in weights:
        if is_truncated:
            x, weight = (((t.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for t in (x, weight))
        x = nn.functional.conv2d(x, weight, padding=1).relu()
    return x


@on_gpus(2)
def test_results_may_differ_by_tf32_but_weights_may_not():
    device = world.local_device("cuda")
    for _ in range(10):
        x, weights = torch.randn(1, 16, 8, 8), torch.randn(20, 16, 16, 3, 3) / 8
        agreement.note_tensor(convolved_in_tf32(x, weights, gm.rank() == 1).to(device), "features")
    agreement.check()
    table = torch.randn(5000, 64)
    table[-1] += gm.rank() * torch.randn(64) / 4  # One new token, which each rank has drawn for itself.
    for differing in nn.Parameter(table.to(device)), (x * (1 + gm.rank() / 10)).to(device):
        agreement.note_tensor(differing, "a tensor")
        with pytest.raises(gm.RankMismatchError):
            agreement.check()


@on_gpus(2)
def test_a_collective_inside_a_capture_leaves_sketches_for_later():
    x = on_own_gpu(torch.ones(4, 3), sbp.split(0))
    gm.gather(x)
    for is_downloading in False, True:
        agreement.note_tensor(torch.full((3,), 1.0 + gm.rank(), device=x.device), "a weight")
        if is_downloading:
            objects.barrier()
        with streams.capture():
            whole = gm.gather(x)
        assert whole.sum().item() == 12
        with pytest.raises(gm.RankMismatchError):
            agreement.check()


@on_gpus(2)
def test_tensors_are_sketched_on_any_stream():
    device = world.local_device("cuda")
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            agreement.note_tensor(torch.ones(7, device=device), "a weight")
    agreement.check()


# device_map


@on_gpus(2)
@pytest.mark.parametrize("device_map", ["balanced", "cuda"])
def test_a_diffusers_pipeline_loads_on_each_ranks_gpu(device_map, tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
    from diffusers.pipelines import pipeline_utils

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder := tmp_path / str(gm.rank()))
    # diffusers may have been imported, and made this list, before there were GPUs.
    with (
        mock.patch.object(pipeline_utils, "SUPPORTED_DEVICE_MAP", ["balanced", "cuda", "cpu"]),
        global_mode(),
    ):
        pipe = adapt(DDPMPipeline.from_pretrained)(folder, device_map=device_map)
    assert pipe.device == torch.device("cuda", gm.rank())


@on_gpus(2, gpus=1)
@pytest.mark.parametrize("device_map", ["auto", "balanced", "cuda", "cuda:1", 1, {"": 1}], ids=str)
def test_transformers_finds_a_gpu_that_ranks_share(device_map):
    from transformers.integrations.accelerate import check_and_set_device_map

    (device,) = adapt(check_and_set_device_map)(device_map=device_map).values()
    assert str(device) == "cuda:0" and os.environ["LOCAL_RANK"] == str(gm.rank())

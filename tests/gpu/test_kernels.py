"""The kernels on a real GPU: the emulated tests' cases, and what only a GPU has."""

import contextlib

import globalmode_kernels as gk
import numpy as np
import pytest
import torch
from globalmode_kernels.runtime.kernel import KERNELS

import globalmode as gm
from tests.kernels import cases, models
from tests.kernels.cases import CASES, DTYPES, LARGE_CASES, arguments, assert_rounded_once, expected_of


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def block(x, weight):
    x = gk.geglu(gk.group_norm_silu(x, 2, weight))
    return torch.stack(gk.fused_qkv_reshape(*x.chunk(3, -1), 2, head_major=True))


def block_inputs():
    return torch.randn(3, 4, 96, device="cuda"), torch.randn(4, device="cuda")


def assert_is_block_of(got, x, weight):
    expected = block(x.cpu().double(), weight.cpu().double())
    torch.testing.assert_close(got.cpu().double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", [*CASES, *LARGE_CASES])
def test_matches_float64(launches, case, dtype):
    args = arguments(case, dtype, "cuda")
    got = case.function(*args)
    assert_rounded_once(got, expected_of(case, args), dtype)
    cases.assert_laid_out(case, args, got)
    assert launches or case.is_wide is None


def test_qkv_takes_float64(launches):
    args = (*torch.randn(7, 3, 96, dtype=torch.float64, device="cuda").chunk(3, -1), 4)
    assert all(map(torch.equal, gk.fused_qkv_reshape(*args), cases.headed(*args))) and launches


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.zeros(2**15 + 1, 8, 2**13, dtype=torch.float16, device="cuda")
    x[-1].normal_()
    row = x[-1:].cpu().double()
    assert_rounded_once(gk.host_scalar_add(x, 1.5)[-1:], row + 1.5, x.dtype)
    assert_rounded_once(gk.geglu(x)[-1:], cases.gated(row), x.dtype)
    assert_rounded_once(gk.group_norm_silu(x, 2)[-1:], cases.normed(row, 2), x.dtype)


def test_gradients_match_the_cpus():
    inputs = [tensor.requires_grad_() for tensor in block_inputs()]
    twins = [tensor.detach().cpu().requires_grad_() for tensor in inputs]
    got, expected = (torch.autograd.grad(block(*args).square().sum(), args) for args in (inputs, twins))
    torch.testing.assert_close([grad.cpu() for grad in got], list(expected), atol=1e-3, rtol=1e-3)


def test_launches_follow_the_current_stream():
    x, weight = block_inputs()
    block(x, weight)
    late, busy, side = torch.zeros_like(x), torch.ones(4096, 4096, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(20):
            busy @ busy
        late.copy_(x)  # A launch on any other stream would get here first, and read zeros.
        got = block(late, weight)
    side.synchronize()
    assert_is_block_of(got, x, weight)


def test_a_tensor_on_another_gpu_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weight = (tensor.to("cuda:1") for tensor in block_inputs())
    assert_is_block_of(block(x, weight), x, weight)
    assert torch.cuda.current_device() == 0


def test_a_captured_graph_replays_on_new_values(launches):
    x, weight = block_inputs()
    block(x, weight)
    launches.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = block(x, weight)
    assert len(launches) == 3
    x.normal_()
    graph.replay()
    assert_is_block_of(got, x, weight)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_capture_refuses_host_inputs(home):
    x, scalar = torch.ones(8, device="cuda"), torch.tensor(1.0, device=home)
    gk.host_scalar_add(x, scalar)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x * 2
        with pytest.raises(gm.GlobalModeError, match="CUDA graph"):
            gk.host_scalar_add(doubled, scalar)


def test_host_inputs_cause_no_sync(launches):
    sample, uncond, cond = torch.randn(3, 2, 4, 8, 8, device="cuda")
    args = (sample, uncond, cond, torch.tensor(7.5), cases.COEFFICIENTS)
    gk.guided_step(*args)
    launches.clear()
    with no_syncs():
        got, plain = gk.guided_step(*args), KERNELS["guided_step"].reference(*args, None)
    assert len(launches) == 1
    torch.testing.assert_close(got, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_reads_host_inputs_afresh(mode):
    compiled = torch.compile(lambda x, s: gk.host_scalar_add(x * 2, s) * 3, mode=mode, fullgraph=True)
    x = torch.ones(64, device="cuda")
    for value in (1.0, 2.0, 3.0, 4.0):
        assert compiled(x, torch.tensor(value)).tolist() == [3 * (2 + value)] * 64


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_fused_pipeline_gives_the_unfused_images(launches, layout):
    pipe = models.tiny_pipeline().to("cuda")
    pipe.unet.to(memory_format=layout)
    expected = models.images_of(pipe, 3)
    gk.fuse(pipe)
    np.testing.assert_allclose(models.images_of(pipe, 3), expected, atol=1e-4, rtol=0)
    kernels = {"geglu", "group_norm_silu", "biased_residual", "guided_step"}
    assert {entry.source.name for entry in launches} == kernels


@pytest.mark.parametrize("name", models.KERNELS_OF)
@pytest.mark.parametrize("is_autocast", [False, True])
@torch.no_grad()
def test_a_fused_model_gives_the_stock_result(launches, name, is_autocast):
    model, args = models.built(getattr(models, name), device="cuda")
    with torch.autocast("cuda", enabled=is_autocast):
        expected = models.output(model, args)
        gk.fuse(model)
        got = models.output(model, args)
    assert got.dtype == expected.dtype
    assert (got - expected).float().norm() < (1e-2 if is_autocast else 1e-3) * expected.float().norm()
    assert is_autocast or {entry.source.name for entry in launches} == models.KERNELS_OF[name].keys()

"""The check that each kernel passes on a device before it is believed."""

import warnings

import globalmode_kernels as gk
import pytest
import torch
from globalmode_kernels.runtime import drivers
from globalmode_kernels.runtime.kernel import KERNELS

from tests.kernels import cases


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_the_check_reaches_every_entry(fresh_emulator, kernel):
    for dtype in kernel.source.dtypes:
        fresh_emulator.launches.clear()
        assert kernel.is_trusted(fresh_emulator, torch.device("cpu"), dtype)
        assert {entry for entry, _ in fresh_emulator.launches} == set(kernel.source.entries(dtype))


def test_it_runs_once_and_leaves_the_random_stream_alone(fresh_emulator):
    x, state = torch.ones(2, 8), torch.get_rng_state()
    gk.geglu(x)
    assert len(fresh_emulator.launches) > 1 and torch.equal(state, torch.get_rng_state())
    fresh_emulator.launches.clear()
    gk.geglu(x)
    assert len(fresh_emulator.launches) == 1


def test_it_passes_under_autocast_and_other_defaults(fresh_emulator):
    x = torch.randn(2, 8, 4, 4).bfloat16()
    with (
        warnings.catch_warnings(action="error"),
        torch.autocast("cpu"),
        torch.inference_mode(),
        torch.device("meta"),
    ):
        got = gk.group_norm_silu(x, 2)
    cases.assert_rounded_once(got, cases.normed(x.double(), 2), torch.bfloat16)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_kernel_warns_once_and_the_reference_takes_over(fresh_emulator, monkeypatch, fault):
    launch = fresh_emulator.launch

    def faulty(entry, blocks, block, args):
        if fault == "raises":
            raise RuntimeError("no image for this device")
        launch(entry, blocks, block, args)
        args[1].view(-1)[-1] += 0.01

    monkeypatch.setattr(fresh_emulator, "launch", faulty)
    x = torch.randn(4, 16)
    with pytest.warns(gk.KernelWarning, match="geglu kernel failed its check for torch.float32"):
        first = gk.geglu(x)
    with warnings.catch_warnings(action="error"):
        second = gk.geglu(x)
    for got in (first, second):
        cases.assert_rounded_once(got, cases.gated(x.double()), torch.float32)


def test_an_unchecked_kernel_is_not_captured(fresh_emulator):
    x = torch.randn(4, 16)
    fresh_emulator.capturing = True
    cases.assert_rounded_once(gk.geglu(x), cases.gated(x.double()), torch.float32)
    assert not fresh_emulator.launches
    fresh_emulator.capturing = False
    gk.geglu(x)
    assert fresh_emulator.launches


def test_float64_arithmetic_is_left_to_the_reference(emulator):
    x = torch.randn(4, 16, dtype=torch.float64)
    torch.testing.assert_close(gk.geglu(x), cases.gated(x), rtol=1e-12, atol=1e-14)
    assert not emulator.launches


def test_a_gpu_without_a_working_cupy_runs_the_references(monkeypatch):
    def fail(device):
        raise ImportError("libnvrtc.so is missing")

    monkeypatch.setattr(drivers, "DRIVERS", {})
    monkeypatch.setattr(drivers, "CupyDriver", fail)
    monkeypatch.setattr(drivers, "can_launch", lambda: False)
    with warnings.catch_warnings(action="error"):
        assert drivers.driver_for(torch.device("cuda", 0)) is None
    monkeypatch.setattr(drivers, "can_launch", lambda: True)
    with pytest.warns(gk.KernelWarning, match="libnvrtc"):
        assert drivers.driver_for(torch.device("cuda", 1)) is None

"""Launch plans and compiled files: each thing that they assume is changed between two calls."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import globalmode_kernels as gk
import pytest
import torch
from globalmode_kernels.ops import gated_residual, host_scalar_add
from globalmode_kernels.runtime import cache, nvrtc, program

from globalmode._torch import storages
from tests.kernels import cases

CHANGES = {
    "values": lambda x, y, gate: (x + 1, y - 1, gate * 2),
    "shape": lambda x, y, gate: (x[:, :2], y[:, :2], gate),
    "a later tensor's shape": lambda x, y, gate: (x, y, gate[:1]),
    "strides": lambda x, y, gate: (x, y.mT.contiguous().mT, gate),
    "alignment": lambda x, y, gate: (x, cases.shifted(torch.randn, *y.shape).copy_(y), gate),
    "dtype": lambda x, y, gate: (x.bfloat16(), y.bfloat16(), gate),
    "a lazy negation": lambda x, y, gate: (x, torch._neg_view(y), gate),
    "the same tensor twice": lambda x, y, gate: (x, x, gate),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("order", [1, -1])
def test_a_plan_serves_only_calls_like_its_own(emulator, change, order):
    args = torch.randn(2, 4, 8), torch.randn(2, 4, 8), torch.randn(2, 1, 8)
    for x, y, gate in [args, CHANGES[change](*args)][::order] * 2:
        cases.assert_rounded_once(gk.gated_residual(x, y, gate), x.double() + gate * y.double(), x.dtype)
    assert len(emulator.launches) == 4


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="needs a later torch")
def test_a_launch_does_not_look_like_a_write_to_its_operands(emulator):
    args = [torch.randn(2, 4, 8) for _ in range(3)]
    assert all(map(storages.arm, args))
    assert torch.equal(gk.gated_residual(*args), gk.gated_residual(*args))
    assert len(emulator.launches) == 2 and all(map(storages.is_armed, args))


def test_a_replay_skips_the_checks_and_holds_no_tensor(emulator):
    args = [torch.randn(2, 4, 8) for _ in range(3)]
    held = [weakref.ref(tensor) for tensor in (*args, gk.gated_residual(*args))]
    with mock.patch.object(gated_residual.KERNEL, "check", side_effect=AssertionError):
        first, second = gk.gated_residual(*args), gk.gated_residual(*args)
    assert first.data_ptr() != second.data_ptr() and len(emulator.launches) == 3
    del args
    gc.collect()
    assert not any(tensor() is not None for tensor in held)


def test_a_plan_gives_way_to_autograd_and_to_another_driver(emulator, monkeypatch):
    x = torch.randn(2, 8)
    gk.geglu(x)
    with torch.no_grad():
        gk.geglu(x.requires_grad_())
    assert gk.geglu(x).requires_grad
    monkeypatch.setitem(gk.runtime.drivers.DRIVERS, x.device, None)
    emulator.launches.clear()
    gk.geglu(x.detach())
    assert not emulator.launches


def test_a_plan_is_for_one_set_of_constants_and_one_dtype_of_each_tensor(emulator):
    x, scale = torch.randn(2, 4, 8).bfloat16(), torch.randn(2, 1, 8).bfloat16()
    for given, eps in [(scale, 1e-5), (scale.float(), 1e-5), (scale, 0.5)] * 2:
        expected = torch.layer_norm(x.double(), (8,), eps=eps) * (1 + scale.double())
        cases.assert_rounded_once(gk.modulated_layer_norm(x, given, eps=eps), expected, x.dtype)


def test_a_refusal_is_remembered_only_for_such_arguments(emulator):
    kernel, (x, y, gate) = gated_residual.KERNEL, torch.randn(3, 2, 4, 8)
    for _ in range(2):
        assert kernel.call((x, y, gate[:, :2]), or_none=True) is None
        torch.testing.assert_close(kernel.call((x, y, gate), or_none=True), x + gate * y)
    with pytest.raises(ValueError, match="needs gate to be"):
        kernel(x, y, gate[:, :2])
    with pytest.raises(TypeError, match="dense tensors"):
        kernel(x, y, gate.to_sparse())


def test_one_plan_serves_every_host_value(emulator):
    x, scalar = torch.zeros(4), torch.tensor(1.0)
    assert [gk.host_scalar_add(x, value)[0] for value in (0.5, 1.5, 2.5)] == [0.5, 1.5, 2.5]
    assert [gk.host_scalar_add(x, scalar.add_(1))[0] for _ in range(2)] == [2, 3]
    assert len(host_scalar_add.KERNEL.plans) == 2
    gk.guided_step(x, x, x, 1.0, cases.COEFFICIENTS)
    with pytest.raises(ValueError, match="no noise"):
        gk.guided_step(x, x, x, 1.0, cases.NOISY)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Counts the compilations, of a copy of the sources."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in program, nvrtc:
        monkeypatch.setattr(module, "SOURCES", tmp_path / "cuda")
    shutil.copytree(host_scalar_add.__file__.rpartition("ops")[0] + "cuda", tmp_path / "cuda")
    with mock.patch.object(nvrtc, "compile_source", wraps=nvrtc.compile_source) as spy:
        yield spy


def load(dtype=torch.float32, arch=80):
    return cache.load_or_compile(host_scalar_add.SOURCE, dtype, arch)


def test_those_who_start_together_compile_once(compiler):
    with ThreadPoolExecutor(4) as pool:  # each opens the lock's file for itself, as ranks do
        images = list(pool.map(lambda _: load(), range(4)))
    assert compiler.call_count == 1 and images[0][0].startswith(b"\x7fELF")
    assert images == [images[0]] * 4 and set(images[0][1]) == set(
        host_scalar_add.SOURCE.entries(torch.float32)
    )


def test_whatever_decides_the_image_is_in_its_name(compiler):
    load(), load(torch.float16), load(arch=90), load()
    assert compiler.call_count == 3
    for name in "host_scalar_add.cu", "common.cuh":
        with (program.SOURCES / name).open("a") as file:
            file.write("// edited\n")
        load()
    assert compiler.call_count == 5


def test_a_damaged_file_is_replaced(compiler):
    image = load()
    (path,) = cache.folder().glob("*.zip")
    whole = path.read_bytes()
    for damaged in whole[:100], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]:
        path.write_bytes(damaged)
        assert load() == load() == image
    assert compiler.call_count == 3


def test_a_folder_that_cannot_be_written_only_warns(compiler, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="Set XDG_CACHE_HOME"):
        assert load()[0].startswith(b"\x7fELF")

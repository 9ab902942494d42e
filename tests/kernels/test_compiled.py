"""NVRTC's output for real GPUs, and the calls into CuPy as far as they go without one."""

import contextlib
import re
from types import SimpleNamespace

import cupy
import pytest
import torch
from globalmode_kernels.ops import host_scalar_add
from globalmode_kernels.runtime import cupy_driver, program
from globalmode_kernels.runtime.cupy_driver import CupyDriver
from globalmode_kernels.runtime.kernel import KERNELS
from globalmode_kernels.runtime.nvrtc import compile_source

BUILDS = [
    pytest.param(kernel.source, dtype, id=f"{name}-{dtype}")
    for name, kernel in KERNELS.items()
    for dtype in kernel.source.dtypes
]
WIDE = r"\.global\S*\.(?:v4\.[fub]32|v2\.[fub]64)"


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(("source", "dtype"), BUILDS)
def test_compiles_to_wide_accesses_without_spills(source, dtype, arch):
    compiled = compile_source(source, dtype, arch, ["--ptxas-options=-v"])
    assert compiled.image.startswith(b"\x7fELF")
    assert "warning" not in compiled.log
    assert ".ftz." not in re.sub(r"\S+\.approx\S*|fma\.rn\.ftz", "", compiled.ptx)

    for entry, symbol in compiled.symbols.items():
        usage = re.search(rf"Function properties for {symbol}\n(.*)", compiled.log)[1]
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in usage, entry
        code = compiled.ptx.split(f".entry {symbol}(")[1].split(".entry")[0]
        if entry.function.endswith("_moments"):  # an IEEE division would keep their loops from unrolling
            assert not re.search(r"(div|rcp)\.rn", code), entry
        if entry.width not in (None, 1):
            assert re.search("ld" + WIDE, code), entry
            assert re.search("st" + WIDE, code) or entry.function.endswith("_moments"), entry


def test_every_source_file_is_a_kernel():
    assert {path.stem for path in program.SOURCES.glob("*.cu")} == set(KERNELS)


def test_an_unknown_gpu_gets_ptx_and_an_ancient_one_an_error():
    assert b".entry" in compile_source(host_scalar_add.SOURCE, torch.float16, 990).image
    with pytest.raises(RuntimeError, match="the GPU is sm_35"):
        compile_source(host_scalar_add.SOURCE, torch.float16, 35)


def test_a_compile_error_shows_the_log(tmp_path, monkeypatch):
    (tmp_path / "broken.cu").write_text("template <typename T> __global__ void broken(T* x) { *x = nope; }")
    monkeypatch.setattr(program, "SOURCES", tmp_path)
    with pytest.raises(RuntimeError, match='"nope" is undefined'):
        compile_source(program.Source("broken", (), plain=("broken",)), torch.float32, 80)


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu makes these calls for real")
def test_cupy_accepts_the_launch_up_to_the_missing_driver(monkeypatch, tmp_path):
    """CuPy's own `Stream` and `Function` check keywords and argument types before they need a GPU."""
    launches, handles = [], [0, 22, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    class Module:
        def load(self, image):
            assert image.startswith(b"\x7fELF")
            with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
                real_module().load(image)
            self.image = image

        def get_function(self, name):
            assert name.encode() in self.image

            def function(*args, **kwargs):
                with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
                    cupy.cuda.Function.__new__(cupy.cuda.Function)(*args, **kwargs)
                launches.append((name, *args, kwargs["stream"].ptr))

            return function

    def current_stream(index):
        handle = handles[len(launches)]
        return SimpleNamespace(__cuda_stream__=lambda: (0, handle))

    real_module = cupy.cuda.Module
    properties = SimpleNamespace(major=8, minor=6, multi_processor_count=84)
    monkeypatch.setattr(cupy.cuda, "Module", Module)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: len(launches))
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(cupy_driver, "cuda_stream_handle", lambda index: handles[len(launches)])

    driver, x = CupyDriver(torch.device("cuda", 0)), torch.zeros(2000)
    outs = [host_scalar_add.KERNEL.launch(driver, x, torch.tensor(0.5)) for _ in handles]
    assert [launch[1:] for launch in launches] == [
        ((2,), (256, 1), (x.data_ptr(), out.data_ptr(), 2000, 0.5), stream)
        for out, stream in zip(outs, handles)
    ]
    assert "host_scalar_addIfLi4E" in launches[0][0]

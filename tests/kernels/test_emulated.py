"""The `.cu` sources, run on the CPU by the public functions and their real launchers."""

import math
import mmap

import globalmode_kernels as gk
import pytest
import torch
from globalmode_kernels.ops import host_scalar_add
from globalmode_kernels.runtime import program
from globalmode_kernels.runtime.program import BLOCK, Entry, Source

from tests.kernels import cases
from tests.kernels.cases import CASES, DTYPES, LARGE_CASES, arguments, assert_rounded_once, expected_of
from tests.kernels.emulator import Emulator, KernelFault, build


def check(emulator, case, dtype, orders=(False, True)):
    args = arguments(case, dtype)
    expected = expected_of(case, args)
    for emulator.reverse in orders:  # the second call replays the plan of the first
        got = case.function(*args)
        assert_rounded_once(got, expected, dtype)
    cases.assert_laid_out(case, args, got)
    widths = {entry.width for entry, _ in emulator.launches} - {None}
    assert widths == {None: set(), False: {1}, True: {16 // dtype.itemsize}}[case.is_wide]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_float64_in_both_thread_orders(emulator, case, dtype):
    check(emulator, case, dtype)


@pytest.mark.parametrize("case", LARGE_CASES)
def test_matches_float64_on_the_largest_shapes(emulator, case):
    check(emulator, case, torch.float16)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("case", [case for case in CASES if case.id.startswith("qkv")])
def test_qkv_is_exact_in_at_most_one_launch(emulator, case, dtype):
    args = arguments(case, dtype)
    assert all(map(torch.equal, case.function(*args), cases.headed(*args)))
    assert len(emulator.launches) == (case.is_wide is not None)


def test_qkv_returns_views_where_they_are_enough(emulator):
    inputs = torch.randn(3, 5, 2, 8).unbind()
    one_token = torch.randn(3, 1, 2, 8).unbind()
    for given, head_major in ((inputs, False), (one_token, True)):
        views = gk.fused_qkv_reshape(*given, 2, head_major=head_major)
        assert [view.data_ptr() for view in views] == [tensor.data_ptr() for tensor in given]
    assert not emulator.launches


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
class TestGroupNorm:
    @pytest.mark.parametrize("side", [8, 96])
    def test_is_stable_under_a_large_mean(self, emulator, layout, side):
        x = (torch.randn(1, 8, side, side) + 1e4).contiguous(memory_format=layout)
        # float32 spaces these inputs 1e-3 apart. A sum of squares would have no digit of the variance left.
        torch.testing.assert_close(
            gk.group_norm_silu(x, 2).double(), cases.normed(x.double(), 2), rtol=0, atol=3e-3
        )

    def test_half_sums_do_not_overflow(self, emulator, layout):
        x = (torch.randn(1, 8, 64, 64) * 1e4).half().contiguous(memory_format=layout)
        assert_rounded_once(gk.group_norm_silu(x, 2), cases.normed(x.double(), 2), torch.float16)

    def test_fills_a_gpu_at_batch_one(self, emulator, layout):
        gk.group_norm_silu(torch.randn(1, 320, 64, 64).half().contiguous(memory_format=layout), 32)
        passes = [blocks for entry, blocks in emulator.launches if entry.width]
        assert len(passes) == 2 and min(passes) >= 2 * emulator.multiprocessors

    def test_a_small_norm_has_a_block_for_each_multiprocessor(self, emulator, layout):
        gk.group_norm_silu(torch.randn(2, 1280, 8, 8).half().contiguous(memory_format=layout), 32)
        assert min(blocks for entry, blocks in emulator.launches if entry.width) >= emulator.multiprocessors

    def test_a_nan_spoils_only_its_group(self, emulator, layout):
        x = torch.randn(2, 8, 4, 4).contiguous(memory_format=layout)
        x[1, 5, 2, 2] = math.nan
        assert torch.equal(gk.group_norm_silu(x, 2).isnan(), cases.normed(x, 2).isnan())


def test_small_groups_take_one_launch(emulator):
    gk.group_norm_silu(torch.randn(2, 1280, 8, 8), 32)
    assert len(emulator.launches) == 1


def test_extreme_values_pass_through(emulator):
    x = torch.tensor([math.nan, 1e-42, -0.0, 3e38])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(gk.host_scalar_add(x, 0.0), x, **exactly)
    only_clean = torch.tensor([1.0, 0, 2, 1, 0, 0, 0])
    zeros = torch.zeros(4)
    assert gk.guided_step(zeros, x, zeros, 0.0, only_clean)[0].isnan()
    saturating = torch.tensor([[[-1.0, 1.0]]])
    assert gk.group_norm_silu(saturating, 1, torch.tensor([1e3]), eps=0.0).tolist() == [[[0.0, 1e3]]]


def test_indexes_past_32_bits(emulator):
    """Rows 2**31 elements apart, in address space of which only the rows are ever touched."""
    stride = 2**31 + 8
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (2 * stride + 96)), dtype=torch.float16)
    x = memory.as_strided((3, 1, 96), (stride, 96, 1))
    x.copy_(torch.randn(3, 1, 96))
    assert_rounded_once(gk.geglu(x), cases.gated(x.double()), torch.float16)
    args = (*x.chunk(3, -1), 2)
    assert all(map(torch.equal, gk.fused_qkv_reshape(*args), cases.headed(*args)))
    assert len(emulator.launches) == 2


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.id.endswith(("-latents", "-clip", "u-mid_block"))]
)
def test_threads_loop_where_the_grid_is_too_small(emulator, monkeypatch, case):
    monkeypatch.setattr(program, "MOST_BLOCKS", 3)
    check(emulator, case, torch.float32, orders=[False])


class TestTheEmulatorCatches:
    ENTRY = Entry(host_scalar_add.SOURCE, "host_scalar_add", torch.float32, 4)

    def test_an_overrun(self, fresh_emulator):
        with pytest.raises(KernelFault, match="AddressSanitizer"):
            fresh_emulator.launch(self.ENTRY, 1, (BLOCK, 1), (torch.ones(8), torch.ones(9), 9, 1.0))

    def test_a_misaligned_load(self, fresh_emulator):
        with pytest.raises(KernelFault, match="misaligned"):
            fresh_emulator.launch(self.ENTRY, 1, (BLOCK, 1), (torch.ones(9)[1:], torch.ones(8), 8, 1.0))

    def test_an_argument_of_the_wrong_type(self, fresh_emulator):
        with pytest.raises(AssertionError):
            fresh_emulator.launch(self.ENTRY, 1, (BLOCK, 1), (torch.ones(8), torch.ones(8), 8, 1))

    def test_a_missing_barrier(self, tmp_path, monkeypatch):
        (tmp_path / "racy.cu").write_text("""
            #include "common.cuh"
            template <typename T> KERNEL racy(const T* x, T* out) {
                __shared__ T first;
                if (threadIdx.x == 0) first = x[0];
                __shfl_xor_sync(0xffffffffu, 0.0f, 1);
                out[threadIdx.x] = first;
            }""")
        monkeypatch.setattr(program, "SOURCES", tmp_path)
        source = Source("racy", (), plain=("racy",), dtypes=(torch.float32,))
        emulator, is_right = Emulator(build([source], tmp_path)), []
        for emulator.reverse in (False, True):
            x, out = torch.randn(1), torch.empty(BLOCK)
            emulator.launch(source.entries(torch.float32)[0], 1, (BLOCK, 1), (x, out))
            is_right.append(bool((out == x).all()))
        emulator.close()
        assert is_right == [True, False]

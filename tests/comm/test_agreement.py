"""Ranks that disagree all get one error, and can go on afterwards."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import globalmode as gm
from globalmode.boxing import box, start_sum
from globalmode.comm import agreement, objects, world
from globalmode.comm.agreement.checksums import Sketches, checksum
from globalmode.comm.source_lines import SourceLine
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, partial_sum, split
from tests.harness import on_ranks


def layout(sbp, size):
    return Layout.of(gm.placement("cpu"), [sbp], (size,))


def summing(size):
    """The arguments of `box` for a sum of ones."""
    return torch.ones(size), layout(partial_sum, size), layout(broadcast, size)


def here(offset=0):
    return f"test_agreement.py:{sys._getframe(1).f_lineno + offset}"


def assert_recovered():
    assert box(*summing(3)).tolist() == [gm.world_size()] * 3


@on_ranks(2, 3)
@pytest.mark.parametrize("sizes", [(4, 4), (4, 5), (4, 500_000), (400_000, 500_000)])
def test_different_collectives_name_each_ranks_line(sizes):
    first, second = here(3), here(5)
    with pytest.raises(gm.RankMismatchError) as caught:
        if gm.rank() == 0:
            box(*summing(sizes[0]))
        else:
            box(*summing(sizes[1]))
    lines = str(caught.value).splitlines()
    assert any(line.startswith("  rank 0: ") and first in line for line in lines)
    assert any(line.startswith(("  rank 1: ", "  ranks 1, 2: ")) and second in line for line in lines)
    assert_recovered()


@on_ranks(2)
@pytest.mark.parametrize("what", ["size", "dtype", "extents", "kind"])
def test_different_collectives_on_one_line(what):
    piece, source, target = summing(4 + gm.rank() * (what == "size"))
    if what == "dtype" and gm.rank():
        piece = piece.int()
    if what == "extents":
        source = Layout.of(source.placement, [split(0)], (4,), {0: (4 - 4 * gm.rank(), 4 * gm.rank())})
    with pytest.raises(gm.RankMismatchError):
        objects.barrier() if what == "kind" and gm.rank() else box(piece, source, target)
    assert_recovered()


@on_ranks(3)
@pytest.mark.parametrize("odd_one_out", ["size", "box"])
def test_a_sum_in_the_background_is_checked_too(odd_one_out):
    with pytest.raises(gm.RankMismatchError, match="a bucket"):
        if gm.rank() == 1 and odd_one_out == "box":
            box(*summing(8))
        handles = [start_sum(torch.ones(8 + (gm.rank() == 1)), layout(partial_sum, 8)) for _ in range(3)]
        handles[0].wait()
    assert_recovered()


@on_ranks(3)
def test_the_first_differing_note_is_shown_among_many():
    for step in range(900):
        agreement.note(f"step {step}" + " with another argument" * (step == 450 and gm.rank() == 2))
    with pytest.raises(gm.RankMismatchError) as caught:
        box(*summing(2))
    assert f"{here(-3)}: step 450\n" in str(caught.value)
    assert f"{here(-4)}: step 450 with another argument\n" in str(caught.value)
    assert_recovered()


@on_ranks(2)
def test_only_digests_decide():
    digest = agreement.note("an op")
    agreement.note("an op") if gm.rank() else agreement.fold(digest)
    agreement.check()
    if gm.rank():
        agreement.fold(digest)
    with pytest.raises(gm.RankMismatchError):
        agreement.check()


@on_ranks(2)
def test_order_counts_and_the_log_is_bounded():
    for step in range(5000):
        agreement.note(str(step if gm.rank() else 4999 - step))
    assert len(agreement.digest.account("", None).notes) <= 2048
    with pytest.raises(gm.RankMismatchError, match="4999"):
        agreement.check()


@on_ranks(2)
def test_a_differing_plain_tensor_names_the_cure():
    weight = torch.randn(300, 300, requires_grad=True)
    agreement.note_tensor(weight.T if gm.rank() else weight.T.contiguous(), "the weight")
    agreement.check()
    agreement.note_tensor(weight.T if gm.rank() else weight, "the weight")
    with pytest.raises(gm.RankMismatchError, match=r"(?s)the weight.*equal on all ranks.*gm\.to_global"):
        box(*summing(2))


@on_ranks(2)
def test_every_kind_of_tensor_can_be_noted():
    resizable = torch.ones(2)
    kinds = [torch.eye(2).to_sparse(), torch.empty(3, device="meta"), torch.empty(0), torch.tensor(1j).conj()]
    for tensor in *kinds, resizable, resizable.bool(), resizable.bfloat16(), torch.ones(()).expand(4):
        agreement.note_tensor(tensor, "a tensor")
    agreement.check()
    assert resizable.resize_(1000).shape == (1000,)


def near_misses(tensor):
    yield -tensor
    yield tensor.flip(0)
    yield tensor.roll(len(tensor) // 2)
    for index in 0, 1, len(tensor) // 2, -1:
        changed = tensor.clone()
        changed[index] += 100
        yield changed
        changed = tensor.clone()
        changed[[index, 3]] = tensor[[3, index]]
        yield changed


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int16])
@pytest.mark.parametrize("size", [10, 4096 * 16, 4096 * 16 + 3])
def test_checksums_see_every_element_and_its_position(dtype, size):
    tensor = (torch.arange(size) % 30_011 + 1).to(dtype)
    assert checksum(tensor) == checksum(tensor.clone())
    assert all(checksum(other) != checksum(tensor) for other in near_misses(tensor))


def sketch(tensor):
    sketches = Sketches()
    sketches.add(tensor, "", SourceLine("", 0))
    assert sketches.advance(may_wait=False) == 0
    assert sketches.advance(may_wait=True) == 1
    return sketches.ready[0][0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("size", [20, 1 << 19])
def test_sketches_allow_rounding_and_nothing_more(dtype, size):
    torch.manual_seed(0)
    tensor = torch.randn(size, dtype=dtype)
    rounded = tensor * (1 + 2 * torch.finfo(dtype).eps * torch.randn(size).sign()).to(dtype)
    assert not torch.equal(tensor, rounded) and sketch(tensor).is_close(sketch(rounded))
    for other in -tensor, tensor.flip(0), tensor.roll(size // 2), torch.randn_like(tensor):
        assert not sketch(tensor).is_close(sketch(other))


def test_sketches_of_integers_and_masks():
    assert not sketch(torch.tensor(4_000_001)).is_close(sketch(torch.tensor(4_000_002)))
    mask = torch.tensor([0, -torch.inf, torch.nan, torch.finfo(torch.float32).min])
    assert sketch(mask).is_close(sketch(mask)) and not sketch(mask).is_close(sketch(mask.flip(0)))


@on_ranks(2)
def test_a_second_thread_cannot_communicate_and_does_not_disturb():
    arguments = summing(2)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(gm.GlobalModeError, match="second thread"):
            pool.submit(box, *arguments).result()
        pool.submit(agreement.note, f"{threading.get_ident()} {gm.rank()}").result()
    assert_recovered()


@on_ranks(2)
def test_backward_may_communicate_unless_a_second_thread_runs_it():
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(lambda grad: box(grad, layout(partial_sum, 2), layout(broadcast, 2)))
    leaf.sum().backward()
    assert leaf.grad.tolist() == [2, 2]
    with ThreadPoolExecutor(1) as pool, pytest.raises(gm.GlobalModeError, match="second thread"):
        pool.submit(leaf.sum().backward).result()


class Gossip(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with pytest.raises(gm.GlobalModeError, match="worker process"):
            box(*summing(2))
        return world.in_worker(), gm.rank()


@on_ranks(2)
def test_a_dataloader_worker_cannot_communicate():
    loader = torch.utils.data.DataLoader(Gossip(), None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[True, gm.rank()]]
    assert not world.in_worker()
    assert_recovered()


@on_ranks(2)
def test_muting_holds_for_its_own_thread_only():
    with agreement.muted():
        agreement.note(f"a rehearsal on rank {gm.rank()}")
    agreement.check()
    elsewhere = agreement.muted()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(elsewhere.__enter__).result()
        agreement.note(f"rank {gm.rank()}")
        pool.submit(elsewhere.__exit__, None, None, None).result()
    with pytest.raises(gm.RankMismatchError):
        agreement.check()

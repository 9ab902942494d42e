"""Boxing of local pieces on real ranks."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

import globalmode as gm
from globalmode.boxing import box, plan, start_sum
from globalmode.comm import objects
from globalmode.layouts import Layout, Placement
from globalmode.sbp import broadcast, partial_sum, split
from tests.boxing.layouts import (
    OTHERS,
    SUMMABLE,
    assembled,
    disguised,
    everyones,
    piece_of,
    random_pair,
    random_value,
    same_bits,
)
from tests.harness import on_ranks

B, P, S0, S1 = broadcast, partial_sum, split(0), split(1)
FOUR = [0, 1, 2, 3]


def layout(ranks, *sbp, shape):
    return Layout.of(Placement("cpu", ranks), sbp, shape)


@on_ranks(4)
@pytest.mark.parametrize("dtype", SUMMABLE + OTHERS, ids=str)
def test_random_layout_pairs(dtype):
    for seed in range(25):
        rng = random.Random(f"{dtype} {seed}")
        source, target = random_pair(rng, 4, partial=dtype in SUMMABLE)
        whole = random_value(source.shape, dtype)
        piece = piece_of(whole, source, gm.rank())
        given = disguised(piece, rng) if seed % 2 else piece.clone()
        with gm.trace() as log:
            result = box(given, source, target)
        steps = plan(source, target)
        assert same_bits(assembled(everyones(result), target), whole), steps
        assert same_bits(given, piece)
        assert [entry.name for entry in log.collectives] == [
            s.name for s in steps.steps if not steps.is_local
        ]
        assert log.bytes_sent == steps.elements_sent(gm.rank()) * dtype.itemsize


@on_ranks(2, 3, 4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 1000, 100_000])
def test_sums_have_the_same_bits_on_every_rank(dtype, size):
    terms = (torch.randn(gm.world_size(), size) * 10.0 ** torch.randint(-3, 4, (gm.world_size(), size))).to(
        dtype
    )
    ranks = range(gm.world_size())
    result = box(terms[gm.rank()], layout(ranks, P, shape=(size,)), layout(ranks, B, shape=(size,)))
    assert all(same_bits(result, other) for other in everyones(result))
    error = (result.double() - terms.double().sum(0)).abs()
    assert (error <= 2 * torch.finfo(dtype).eps * terms.double().abs().sum(0)).all()


@on_ranks(3)
@pytest.mark.parametrize("sbp", [B, S0])
def test_infinities_and_nans_survive_becoming_partial(sbp):
    whole = torch.tensor([float("inf"), float("nan"), -float("inf"), 1.5])
    source, partial, target = (layout([0, 1, 2], entry, shape=(4,)) for entry in (sbp, P, B))
    result = box(box(piece_of(whole, source, gm.rank()), source, partial), partial, target)
    torch.testing.assert_close(result, whole, rtol=0, atol=0, equal_nan=True)


def test_local_conversions_need_no_peers_and_make_views():
    whole = torch.arange(12.0).view(4, 3)
    with gm.trace() as log:
        piece = box(whole, layout(FOUR, B, shape=(4, 3)), layout([1, 0], S0, shape=(4, 3)))
    assert piece.data_ptr() == whole[2].data_ptr() and torch.equal(piece, whole[2:])
    assert log.collectives == []


def test_a_piece_must_fit_its_layout():
    with pytest.raises(gm.LayoutError, match=r"shape \[3\].*has shape \[2\]"):
        box(torch.zeros(3), layout([0, 1], S0, shape=(4,)), layout([0, 1], B, shape=(4,)))


@on_ranks(2)
def test_a_torch_function_mode_sees_nothing():
    class Refuse(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            raise AssertionError(f"the mode saw {func}")

    piece, partial = torch.ones(6, requires_grad=True), layout([0, 1], P, shape=(6,))
    flat, whole = torch.ones(6), layout([0, 1], B, shape=(6,))
    with Refuse():
        result = box(piece, partial, whole)
        start_sum(flat, partial).wait()
        objects.all_gather_object("text")
    assert result.tolist() == flat.tolist() == [2] * 6


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int16])
def test_sums_stay_in_flight_while_other_collectives_run(dtype):
    size, ranks = gm.world_size(), range(gm.world_size())
    buckets = [torch.full((length,), gm.rank() + 1, dtype=dtype) for length in (1, 50_000, 0, 7)]
    handles = []
    for bucket in buckets:
        handles.append(start_sum(bucket, layout(ranks, P, shape=bucket.shape)))
        mine = torch.tensor([gm.rank()])
        assert box(mine, layout(ranks, S0, shape=(size,)), layout(ranks, B, shape=(size,))).tolist() == [
            *ranks
        ]
    for handle in reversed(handles):
        handle.wait()
    for bucket in buckets:
        assert torch.equal(bucket, torch.full_like(bucket, size * (size + 1) // 2))


@on_ranks(2)
def test_a_sum_does_not_wait_for_a_slower_rank(tmp_path):
    flat, signal = torch.ones(5), tmp_path / "started"
    while gm.rank() == 1 and not signal.exists():
        pass
    with gm.trace() as log:
        handle = start_sum(flat, layout([0, 1], P, shape=(5,)))
    signal.touch()
    handle.wait()
    assert flat.tolist() == [2] * 5
    assert sum(objects.all_gather_object(log.bytes_sent)) == 2 * flat.nbytes


@on_ranks(4)
def test_a_sum_over_one_axis_or_some_ranks():
    flat = torch.full((2 + gm.rank() % 2,), 10.0 ** gm.rank())
    start_sum(flat, layout([[0, 1], [2, 3]], P, S0, shape=(5,))).wait()
    assert flat.tolist() == ([1010] * 3 if gm.rank() % 2 else [101] * 2)
    flat = torch.full((2 if gm.rank() % 2 else 0,), 10.0 ** gm.rank())
    start_sum(flat, layout([3, 1], P, shape=(2,))).wait()
    assert flat.tolist() == ([1010] * 2 if gm.rank() % 2 else [])


@on_ranks(2)
def test_a_tensor_large_enough_for_huge_pages():
    whole = torch.arange(2049 * 4099, dtype=torch.int32).view(2049, 4099)
    source, target = (layout([0, 1], sbp, shape=whole.shape) for sbp in (S1, B))
    assert torch.equal(box(piece_of(whole, source, gm.rank()), source, target), whole)

"""Boxing through the public API, on four real ranks."""

import random
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import globalmode as gm
from globalmode.boxing import box
from globalmode.comm import objects
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, partial_sum, split
from tests.boxing.layouts import (
    OTHERS,
    SUMMABLE,
    assembled,
    disguised,
    everyones,
    piece_of,
    random_layout,
    random_pair,
    random_placement,
    random_value,
    same_bits,
)
from tests.harness import on_ranks

B, P, S0, S1 = broadcast, partial_sum, split(0), split(1)
FOUR = [0, 1, 2, 3]


def made_of_pieces(whole, layout):
    return gm.from_local(piece_of(whole, layout, gm.rank()), layout.placement, layout.sbp)


@on_ranks(4)
@pytest.mark.parametrize("dtype", SUMMABLE + OTHERS, ids=str)
def test_values(dtype):
    for seed in range(15):
        rng = random.Random(f"values {dtype} {seed}")
        source, target = random_pair(rng, 4, partial=dtype in SUMMABLE)
        whole = random_value(source.shape, dtype)
        piece = piece_of(whole, source, gm.rank())
        tensor = gm.from_local(disguised(piece, rng) if seed % 2 else piece, source.placement, source.sbp)
        result = tensor.to_global(placement=target.placement, sbp=target.sbp)
        case = f"seed {seed}: {source} -> {target}"
        assert (result.placement, result.sbp, result.shape) == (target.placement, target.sbp, whole.shape), (
            case
        )
        assert same_bits(assembled(everyones(result.to_local()), result.global_layout), whole), case
        assert same_bits(gm.gather(result), whole), case


@on_ranks(4)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("leaf_kind", ["global", "pieces", "plain"])
def test_gradients(dtype, leaf_kind):
    for seed in range(25):
        rng = random.Random(f"gradients {dtype} {leaf_kind} {seed}")
        source, middle = random_pair(rng, 4)
        last = random_layout(rng, random_placement(rng, 4), source.shape)
        whole, weights = torch.randint(-9, 9, (2, *source.shape)).to(dtype)
        if leaf_kind == "global":
            leaf = tensor = made_of_pieces(whole, source).requires_grad_()
        elif leaf_kind == "pieces":
            leaf = piece_of(whole, source, gm.rank()).requires_grad_()
            tensor = gm.from_local(leaf, source.placement, source.sbp)
        else:
            leaf = whole.clone().requires_grad_()
            tensor = gm.to_global(leaf, source.placement, source.sbp)
        result = tensor.to_global(middle.placement, middle.sbp).to_global(last.placement, last.sbp)
        result.backward(made_of_pieces(weights, random_layout(rng, last.placement, last.shape)))

        case = f"seed {seed}: {source} -> {middle} -> {last}"
        if leaf_kind == "pieces":
            # Each term of a sum gets the whole gradient.
            sbp = tuple(B if entry == P else entry for entry in source.sbp)
            weights = piece_of(
                weights, Layout(source.placement, sbp, source.shape, source.extents), gm.rank()
            )
        assert isinstance(leaf.grad, gm.GlobalTensor) == (leaf_kind == "global"), case
        assert torch.equal(gm.gather(leaf.grad), weights), case


@on_ranks(4)
def test_the_gradient_of_a_loss_across_placements():
    whole = torch.randn(5, 3, dtype=torch.float64)
    leaf = gm.to_global(whole, gm.placement("cpu", [0, 1]), S0).requires_grad_()
    moved = (leaf * 3).to_global(gm.placement("cpu", [3, 2, 1]), S1)
    moved.square().sum().backward()
    assert leaf.grad.placement == leaf.placement
    torch.testing.assert_close(gm.gather(leaf.grad), 18 * whole)


@on_ranks(4)
def test_a_rank_outside_runs_the_program_and_reads_the_value():
    whole = torch.arange(12.0).view(3, 4)
    tensor = gm.to_global(whole, gm.placement("cpu", [2, 0]), S0)
    result, expected = ((x @ whole.T).relu().sum(1).long() for x in (tensor, whole))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert tensor.to_local().numel() == {2: 8, 0: 4}.get(gm.rank(), 0)
    assert result.to_local().numel() == {2: 2, 0: 1}.get(gm.rank(), 0)
    assert result.tolist() == expected.tolist()
    assert (str(result), result.sum().item()) == (str(expected), expected.sum().item())


@on_ranks(4)
def test_operands_on_different_ranks():
    left = gm.to_global(torch.ones(8, 6), gm.placement("cpu", [0, 1]), S0)
    right = gm.to_global(torch.ones(8, 6), gm.placement("cpu", [2, 3]), B)
    assert (left + right).sum().item() == 96
    assert (left + right.to_global(placement=left.placement)).placement == left.placement


@on_ranks(4)
def test_the_trace_has_each_step_with_its_bytes_and_line():
    tensor = gm.from_local(torch.ones(32, 32), gm.placement("cpu"), P)
    with gm.trace() as log:
        tensor.to_global(sbp=B)
    assert [(step.name, step.bytes_sent) for step in log.collectives] == [
        ("reduce_scatter", 3072),
        ("all_gather", 3072),
    ]
    for step in log.collectives:
        assert Path(step.source.file).read_text().splitlines()[step.source.line - 1].endswith("(sbp=B)")


def bytes_written():
    """By this process, to sockets and files alike."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes through /proc")
@on_ranks(4)
@pytest.mark.parametrize(
    ("source", "target", "least"),
    [
        ((FOUR, S0), (FOUR, S1), 0.75),
        ((FOUR, S0), (FOUR, B), 3),
        ((FOUR, P), (FOUR, S0), 3),
        ((FOUR, P), (FOUR, B), 6),
        (([0, 1], S0), ([1, 2, 3], B), 2.5),
        (([0, 1], B), ([1, 2], B), 1),
        (([0], B), (FOUR, B), 3),
    ],
    ids=str,
)
def test_the_bytes_that_really_cross(source, target, least):
    whole = torch.randn(2048, 1024)
    tensor = gm.to_global(whole, gm.placement("cpu", source[0]), source[1])
    before = bytes_written()
    with gm.trace() as log:
        result = tensor.to_global(gm.placement("cpu", target[0]), target[1])
    objects.barrier()
    written, traced = map(sum, zip(*objects.all_gather_object((bytes_written() - before, log.bytes_sent))))
    assert traced == least * whole.nbytes
    assert traced <= written <= 1.01 * traced
    assert torch.equal(gm.gather(result), whole)


@on_ranks(4)
def test_split_to_split_never_builds_the_whole_tensor():
    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
                sizes.append(result.nbytes)
            return result

    sizes, whole, placement = [], torch.randn(512, 512), gm.placement("cpu")
    source, target = (Layout.of(placement, [sbp], whole.shape) for sbp in (S0, S1))
    piece = piece_of(whole, source, gm.rank())
    with Allocations():
        box(piece, source, target)
    assert whole.nbytes / 4 <= sum(sizes) < whole.nbytes / 2

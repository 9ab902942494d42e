"""Boxing between the host and a simulated accelerator, which counts copies and waits."""

import random

import pytest
import torch

import globalmode as gm
from globalmode.boxing import box, start_sum
from globalmode.comm import agreement, objects
from globalmode.layouts import Layout
from globalmode.sbp import broadcast, partial_sum, split
from tests import simulated_device as sim
from tests.boxing.layouts import assembled, piece_of, random_pair
from tests.harness import on_ranks

with_device = on_ranks(2, pool="sim")


def layout(type, sbp, shape, ranks=None):
    sim.install()
    return Layout.of(gm.placement(type, ranks), [sbp], shape)


@with_device
@pytest.mark.parametrize("types", [("cpu", "sim"), ("sim", "cpu"), ("sim", "sim")], ids="-".join)
def test_random_layout_pairs(types):
    sim.install()
    for seed in range(60):
        source, target = (side.on(type) for side, type in zip(random_pair(random.Random(seed), 2), types))
        whole = torch.randint(-40, 40, source.shape).float()
        result = box(piece_of(whole, source, gm.rank()).to(types[0]), source, target)
        assert result.device.type == types[1]
        assert torch.equal(assembled(objects.all_gather_object(result.cpu()), target), whole)


@with_device
@pytest.mark.parametrize("holders", [[0, 1], [0]])
@pytest.mark.parametrize("dim", [0, 1])
def test_only_the_piece_is_uploaded_from_pinned_memory_without_waiting(holders, dim):
    source, target = layout("cpu", broadcast, (6, 100), holders), layout("sim", split(dim), (6, 100))
    whole = torch.randn(6, 100)
    with sim.watch() as activity:
        result = box(piece_of(whole, source, gm.rank()), source, target)
    assert activity.uploads == [sim.Copy(whole.nbytes // 2, is_pinned=True, is_blocking=False)]
    assert activity.syncs == []
    assert torch.equal(result.cpu(), whole.chunk(2, dim)[gm.rank()])


@with_device
def test_a_local_conversion_stays_on_the_device():
    layouts = [layout("sim", sbp, (4, 4)) for sbp in (broadcast, split(1), partial_sum)]
    whole = torch.ones(4, 4).to("sim")
    with sim.watch() as activity:
        result = box(box(whole, *layouts[:2]), *layouts[1:])
    assert activity.uploads == activity.downloads == activity.syncs == []
    assert result.sum().item() == 8


@with_device
def test_a_bucket_is_summed_through_the_host():
    partial = layout("sim", partial_sum, (5,))
    flat = torch.full((5,), gm.rank() + 1.0).to("sim")
    start_sum(flat, partial).wait()
    assert flat.tolist() == [3] * 5


@with_device
def test_noting_a_device_tensor_never_waits_and_allows_rounding():
    sim.install()
    weight = (torch.randn(50, 50) * (1 + 2e-7 * gm.rank())).to("sim")
    with sim.watch() as activity:
        agreement.note_tensor(weight, "the weight")
        objects.barrier()
    assert activity.syncs == []
    agreement.check()


@with_device
def test_a_differing_device_tensor_is_caught_at_the_next_collective():
    source, target = layout("sim", partial_sum, (2,)), layout("sim", broadcast, (2,))
    weight = torch.randn(50, 50).to("sim")
    agreement.note_tensor(weight.T if gm.rank() else weight, "the weight")
    with pytest.raises(gm.RankMismatchError, match=r"(?s)test_devices.py:\d+: the weight.*gm\.to_global"):
        box(torch.ones(2).to("sim"), source, target)
    assert box(torch.ones(2).to("sim"), source, target).tolist() == [2, 2]

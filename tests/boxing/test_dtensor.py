import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import globalmode as gm
from globalmode.sbp import broadcast, partial_sum, split
from tests.harness import on_ranks

B, P, S0, S1 = broadcast, partial_sum, split(0), split(1)
FOUR, GRID = [0, 1, 2, 3], [[0, 1], [2, 3]]


@on_ranks(4)
@pytest.mark.parametrize(
    ("ranks", "sbp", "placements"),
    [
        (FOUR, S0, (Shard(0),)),
        (FOUR, S1, (Shard(1),)),
        (FOUR, B, (Replicate(),)),
        (FOUR, P, (Partial(),)),
        (GRID, (S0, S0), (Shard(0), Shard(0))),
        (GRID, (P, S1), (Partial(), Shard(1))),
        ([1, 3], S0, (Shard(0),)),
    ],
    ids=str,
)
def test_layouts_that_agree_share_memory_both_ways(ranks, sbp, placements):
    whole = torch.randn(7, 8)
    tensor = gm.to_global(whole, gm.placement("cpu", ranks), sbp)
    with gm.trace() as log:
        converted = gm.to_dtensor(tensor)
        back = gm.from_dtensor(converted)
    assert log.collectives == []
    assert (converted.placements, converted.device_mesh.mesh.tolist()) == (placements, ranks)
    assert (back.placement, back.sbp) == (tensor.placement, tensor.sbp)
    if gm.rank() in tensor.placement:
        assert converted.to_local().data_ptr() == tensor.to_local().data_ptr() == back.to_local().data_ptr()
        assert torch.equal(converted.full_tensor(), whole)
    assert torch.equal(gm.gather(back), whole)


@on_ranks(4)
@pytest.mark.parametrize("ranks", [FOUR, [2, 0, 3, 1]], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 9])
def test_other_extents_and_orders_are_boxed(ranks, rows):
    whole = torch.randn(rows, 2)
    converted = gm.to_dtensor(gm.to_global(whole, gm.placement("cpu", ranks), S0))
    reference = distribute_tensor(whole, converted.device_mesh, [Shard(0)])
    assert torch.equal(converted.to_local(), reference.to_local())
    assert torch.equal(gm.gather(gm.from_dtensor(reference) * 2), whole * 2)


@on_ranks(2)
@pytest.mark.parametrize(("reduce_op", "value"), [("sum", 4), ("avg", 2), ("max", 3)])
def test_partial_dtensors(reduce_op, value):
    mesh = gm.to_dtensor(torch.ones(1)).device_mesh
    partial = DTensor.from_local(torch.full((3,), 1.0 + 2 * gm.rank()), mesh, [Partial(reduce_op)])
    assert gm.from_dtensor(partial).tolist() == [value] * 3


@on_ranks(2)
def test_a_round_trip_keeps_the_users_mesh():
    mesh = DeviceMesh("cpu", [0, 1], mesh_dim_names=("data",))
    original = distribute_tensor(torch.randn(4, 3), mesh, [Shard(0)])
    pending = original.redistribute(mesh, [Replicate()], async_op=True)
    back = gm.to_dtensor(gm.from_dtensor(pending) * 2)
    assert back.device_mesh is mesh
    assert torch.equal((back + original).full_tensor(), 3 * original.full_tensor())


@on_ranks(3)
@pytest.mark.parametrize("sbp", [S0, S1, B, P], ids=str)
def test_gradients_flow_through_both(sbp):
    whole = torch.randn(4, 3, dtype=torch.float64)
    leaf = gm.to_global(whole, gm.placement("cpu"), sbp).requires_grad_()
    gm.from_dtensor(gm.to_dtensor(leaf) * 3).square().sum().backward()
    torch.testing.assert_close(gm.gather(leaf.grad), 18 * whole)

    other = gm.to_dtensor(leaf.detach()).requires_grad_()
    gm.from_dtensor(other).sin().sum().backward()
    torch.testing.assert_close(other.grad.full_tensor(), whole.cos())


@on_ranks(1, pool="with a group")
def test_a_world_of_one_rank():
    assert gm.from_dtensor(gm.to_dtensor(gm.to_global(torch.ones(3), sbp=S0)) + 1).tolist() == [2, 2, 2]


@on_ranks(2)
def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a DTensor, not a Tensor"):
        gm.from_dtensor(torch.ones(1))
    with pytest.raises(TypeError, match="takes a global tensor, not a list"):
        gm.to_dtensor([1])
    with pytest.raises(gm.LayoutError, match="mesh of 2 dimensions"):
        gm.to_dtensor(gm.to_global(torch.ones(2), sbp=S0), DeviceMesh("cpu", [[0], [1]]))
    with pytest.raises(gm.PlacementError, match="do not ascend"):
        gm.from_dtensor(DTensor.from_local(torch.ones(1), DeviceMesh("cpu", [1, 0]), [Shard(0)]))


@on_ranks(2)
def test_replicas_that_differ_and_malformed_arguments_are_refused():
    x = gm.to_global(torch.ones(2))
    differing = DTensor.from_local(torch.full((2,), float(gm.rank())), gm.to_dtensor(x).device_mesh)
    with pytest.raises(gm.RankMismatchError, match=r"from_dtensor\(\) got different values on ranks 0 and 1"):
        gm.from_dtensor(differing)
    with pytest.raises(TypeError, match=r"to_global\(\) cannot take value\['w'\].*from_dtensor"):
        gm.to_global({"w": differing})
    with pytest.raises(TypeError, match=r"to_dtensor\(\) takes a DeviceMesh, not placement"):
        gm.to_dtensor(x, x.placement)

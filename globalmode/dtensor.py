"""Converting between global tensors and PyTorch's DTensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from globalmode import _torch
from globalmode.api import GlobalTensor
from globalmode.comm import startup, world
from globalmode.convert import local_pieces
from globalmode.dispatch import redistribute
from globalmode.engine import commands
from globalmode.errors import LayoutError, PlacementError
from globalmode.layouts import Layout, Placement
from globalmode.sbp import Sbp, broadcast, partial_sum, split
from globalmode.tensor import strides
from globalmode.tensor.sharding import Sharding, all_ranks, unpartial

_meshes: dict[Placement, DeviceMesh] = {}
"""The mesh last used for each placement. Making one starts process groups, which never go away."""


def to_dtensor(tensor: torch.Tensor, device_mesh: DeviceMesh | None = None) -> DTensor:
    """The same value as a DTensor. Every rank must call this. Differentiable.

    The two share memory where the layouts agree. DTensor cuts as `torch.chunk` does and wants ranks in
    ascending order, so other extents and orders are boxed first. The default mesh has the tensor's ranks:
    it is the one last converted from or to, if any. A plain tensor counts as broadcast.
    """
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor):
        raise TypeError(
            f"to_dtensor() takes a global tensor, not a {type(tensor).__name__}. Try gm.to_global()."
        )
    if device_mesh is not None and not isinstance(device_mesh, DeviceMesh):
        raise TypeError(
            f"to_dtensor() takes a DeviceMesh, not {device_mesh!r}. Leave it out to use the tensor's ranks."
        )
    world.require_every_rank("to_dtensor")
    startup.start()
    with _torch.no_torch_function():
        if isinstance(tensor, GlobalTensor):
            placement, sbp = tensor.placement, tensor.sbp
        else:
            commands.compare(tensor, "the plain tensor given to to_dtensor()")
            placement, sbp = all_ranks(tensor.device.type), (broadcast,)
        mesh = _mesh_for(placement) if device_mesh is None else device_mesh
        if mesh.ndim != len(sbp):
            if any(entry != broadcast for entry in sbp):
                raise LayoutError(
                    f"to_dtensor() cannot put sbp {sbp} on a mesh of {mesh.ndim} dimensions. "
                    "Call to_global() first, with one sbp for each of them."
                )
            sbp = (broadcast,) * mesh.ndim
        return _exported(tensor, _chunked(_placement_of(mesh), sbp, tuple(tensor.shape)), mesh)


def from_dtensor(tensor: DTensor) -> GlobalTensor:
    """The same value as a global tensor that shares its memory. Every rank must call this. Differentiable.

    A DTensor placement that no sbp expresses, such as a partial maximum, is replicated first.
    """
    if not isinstance(tensor, DTensor):
        raise TypeError(f"from_dtensor() takes a DTensor, not a {type(tensor).__name__}. Try gm.to_global().")
    world.require_every_rank("from_dtensor")
    startup.start()
    return _imported(tensor, compare=True)


def _imported(tensor: DTensor, compare: bool = False) -> GlobalTensor:
    with _torch.no_torch_function():
        mesh = tensor.device_mesh
        sbp = tuple(map(_sbp_of, tensor.placements))
        layout = _chunked(_placement_of(mesh), sbp, tuple(tensor.shape))
        # A slice of a larger mesh has different ranks in different processes.
        commands.compare(f"from_dtensor() of {layout}")

    def forward(source: Any) -> GlobalTensor:
        source = source.detach()
        if source.placements != _placements_of(layout):
            source = source.redistribute(mesh, _placements_of(layout))
        piece = source.to_local()
        piece = piece.wait() if hasattr(piece, "wait") else piece  # The result of a pending collective.
        if world.rank() in layout.placement and piece.shape != layout.piece_shape(world.rank()):
            raise LayoutError(
                f"the DTensor's piece on rank {world.rank()} has shape {list(piece.shape)}, which does not "
                f"fit {layout} as torch.chunk cuts it. For other cuts, use gm.from_local(d.to_local(), ...)."
            )
        if compare and local_pieces.has_replicas(
            layout.placement, sbp
        ):  # DTensor.from_local does not compare them
            prints = commands.exchange(local_pieces.fingerprint(piece, layout.placement, sbp))
            local_pieces.compare_replicas("from_dtensor", dict(enumerate(prints)), layout)
        return redistribute.from_piece(piece, layout)

    return redistribute.differentiable(tensor, forward, lambda grad: _exported(grad, unpartial(layout), mesh))


def _exported(tensor: torch.Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    if not isinstance(tensor, GlobalTensor) or tensor.global_layout != layout:
        tensor = redistribute.resharded(tensor, Sharding(layout))

    def forward(source: GlobalTensor) -> DTensor:
        shape, stride = source.shape, strides.dense(source.shape, source.stride())
        piece = source.to_local().detach()
        return DTensor.from_local(piece, mesh, _placements_of(layout), shape=shape, stride=stride)

    return redistribute.differentiable(tensor, forward, _imported)


def _chunked(placement: Placement, sbp: tuple[Sbp, ...], shape: tuple[int, ...]) -> Layout:
    """The layout with DTensor's extents: 5 rows on 4 ranks are 2, 2, 1 and 0."""
    extents: dict[int, list[int]] = {}
    for parts, entry in zip(placement.shape, sbp):
        if entry.dim is not None:
            extents[entry.dim] = [
                max(0, min(chunk := -(-size // parts), size - index * chunk))
                for size in extents.get(entry.dim, [shape[entry.dim]])
                for index in range(parts)
            ]
    return Layout.of(placement, sbp, shape, extents)


def _sbp_of(placement: object) -> Sbp:
    # Subclasses of these mean something else.
    if type(placement) is Shard:
        return split(placement.dim)
    return partial_sum if type(placement) is Partial and placement.reduce_op == "sum" else broadcast


def _placements_of(layout: Layout) -> tuple[Shard | Replicate | Partial, ...]:
    return tuple(
        Shard(entry.dim) if entry.dim is not None else Partial() if entry == partial_sum else Replicate()
        for entry in layout.sbp
    )


def _placement_of(mesh: DeviceMesh) -> Placement:
    placement = startup.placement(mesh.device_type, mesh.mesh)
    if not _ascends(placement):
        raise PlacementError(
            f"the ranks of the mesh, {placement.ranks}, do not ascend along each dimension, so DTensor's "
            "coordinates and its collectives may order the pieces differently. Use a mesh with sorted ranks."
        )
    _meshes[placement] = mesh
    return placement


def _mesh_for(placement: Placement) -> DeviceMesh:
    if placement in _meshes:
        return _meshes[placement]
    if not _ascends(placement):
        return _mesh_for(
            Placement(placement.type, torch.tensor(sorted(placement.flat)).view(placement.shape))
        )
    if not dist.is_initialized():
        if world.world_size() > 1:
            raise PlacementError("to_dtensor() needs torch's process group, which has been destroyed.")
        startup.start_lone_group()
    commands.compare(f"a new DeviceMesh for {placement}")
    commands.exchange(None)  # torch would hang, were a rank missing.
    return DeviceMesh(placement.type, placement.ranks)


def _ascends(placement: Placement) -> bool:
    grid = torch.tensor(placement.ranks, device="cpu")
    return all((grid.diff(dim=axis) > 0).all() for axis in range(grid.ndim))

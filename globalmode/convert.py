"""Making global tensors from plain ones, and back."""

import gc
import itertools
from typing import Any, TypeVar

import torch

from globalmode import _torch
from globalmode.comm import agreement, objects, world
from globalmode.containers import map_tensors, tensors_in
from globalmode.dispatch import GlobalTensor
from globalmode.errors import LayoutError
from globalmode.layouts import Layout, Placement, sbp_tuple
from globalmode.sbp import Sbp, broadcast
from globalmode.tensor import crossings, strides
from globalmode.tensor.base import wrap
from globalmode.tensor.form import Form, can_be_global, describe, form_of
from globalmode.tensor.sharding import Sharding, all_ranks, move

T = TypeVar("T")


def to_global(value: T, placement: Placement | None = None, sbp: object = None) -> T:
    """A tensor, a module or nested containers of them, laid out on `placement`.

    Each plain tensor is the *whole* value, and that of the placement's first rank is taken, so this
    also cures tensors that differ between ranks. A module is converted in place and returned. Inside
    modules and containers, a tensor that lacks the split dimension is broadcast. By default plain
    tensors are broadcast to all ranks, and global ones keep their placement or sbp.
    """
    world.start()
    if placement is not None:
        crossings.checked(placement)
    with _torch.no_torch_function():
        is_lone = isinstance(value, torch.Tensor)
        modules = _modules_in(value)
        tables = [table for module in modules for table in _torch.own_tensors(module)]
        held = {id(tensor): tensor for tensor in tensors_in(tables)}
        tensors = list((held | {id(tensor): tensor for tensor in tensors_in(value)}).values())
        converted = dict(zip(map(id, tensors), _convert(tensors, held, placement, sbp, is_lone)))
        converted |= _as_weights(held, converted)
        for table in tables:
            table.update(
                {name: converted[id(tensor)] for name, tensor in table.items() if tensor is not None}
            )
        return map_tensors(lambda tensor: converted[id(tensor)], value)  # type: ignore[no-any-return]


def from_local(piece: torch.Tensor | None, placement: Placement, sbp: object) -> GlobalTensor:
    """A global tensor made of each rank's piece. Pieces may be uneven or empty. Differentiable.

    What a rank outside the placement passes is ignored.
    """
    world.start()
    entries = sbp_tuple(sbp, crossings.checked(placement))
    with _torch.no_torch_function():
        is_plain = (
            isinstance(piece, torch.Tensor) and not isinstance(piece, GlobalTensor) and can_be_global(piece)
        )
        own = (
            (tuple(piece.shape), piece.dtype, piece.requires_grad) if piece is not None and is_plain else None
        )
        facts = objects.all_gather_object(own or type(piece).__name__)
        for rank in placement.flat:
            if isinstance(facts[rank], str):
                raise LayoutError(
                    f"from_local() takes this rank's piece as a plain dense tensor, but rank {rank} passed a "
                    f"{facts[rank]}. Inside global_mode, make the piece under `with global_mode(False):`."
                )
        layout = _joined({rank: facts[rank][:2] for rank in placement.flat}, placement, entries)
        _, dtype, _ = facts[placement.flat[0]]
        requires_grad = any(facts[rank][2] for rank in placement.flat)
        if piece is None or not is_plain or piece.dtype != dtype:
            piece = torch.empty(0, dtype=dtype)
        if piece.requires_grad != requires_grad:  # every rank has to take part in the backward pass
            piece = piece.detach().requires_grad_(requires_grad)
        agreement.note("from_local()")
        return crossings.from_piece(piece, layout)


def gather(value: T) -> T:
    """Whole, plain tensors on every rank, also inside containers. Other values pass through."""
    return map_tensors(  # type: ignore[no-any-return]
        lambda tensor: crossings.gathered(tensor) if isinstance(tensor, GlobalTensor) else tensor, value
    )


def _modules_in(value: object) -> list[torch.nn.Module]:
    if isinstance(value, torch.nn.Module):
        return list(value.modules())
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [module for child in children for module in _modules_in(child)]


def _convert(
    tensors: list[torch.Tensor], held: dict[int, Any], placement: Placement | None, sbp: object, is_lone: bool
) -> list[torch.Tensor]:
    """Each tensor converted; those that modules hold come out as leaves."""
    own = [
        (tuple(t.shape), t.dtype, strides.dense(t.shape, t.stride()), t.device.type)
        if not isinstance(t, GlobalTensor) and can_be_global(t)
        else None
        for t in tensors
    ]
    first = 0 if placement is None else placement.flat[0]
    facts = own
    if not all(isinstance(tensor, GlobalTensor) for tensor in tensors):
        facts = objects.broadcast_object(own, first)
    if [fact is None for fact in facts] != [fact is None for fact in own]:
        raise LayoutError(
            f"to_global() got {len(own)} tensors on rank {world.rank()}, which do not match the {len(facts)} "
            f"on rank {first}. Pass the same structure on every rank."
        )
    results: list[torch.Tensor] = []
    for tensor, fact in zip(tensors, facts):
        source = tensor.detach() if id(tensor) in held else tensor
        if isinstance(source, GlobalTensor):
            wanted = (
                sbp if sbp is None or is_lone else _fitting(sbp, placement or source.placement, source.ndim)
            )
            results.append(source.to_global(placement, wanted))
        elif fact is None:
            results.append(tensor)
        else:
            shape, dtype, stride, device_type = fact
            where = placement or all_ranks(device_type)
            entries = (broadcast,) * where.ndim if sbp is None else sbp_tuple(sbp, where)
            layout = Layout.of(where, entries if is_lone else _fitting(entries, where, len(shape)), shape)
            results.append(_scatter(source, first, form_of(Sharding(layout), dtype, stride)))
    return results


def _fitting(sbp: object, placement: Placement, ndim: int) -> tuple[Sbp, ...]:
    return tuple(
        entry if entry.dim is None or -ndim <= entry.dim < ndim else broadcast
        for entry in sbp_tuple(sbp, placement)
    )


def _scatter(tensor: torch.Tensor, first: int, form: Form) -> GlobalTensor:
    """The first rank's `tensor` in `form`."""
    device = tensor.device
    agreement.note("to_global()")

    def forward(source: torch.Tensor) -> GlobalTensor:
        holder = Sharding(Layout.whole(Placement(device.type, [first]), form.shape))
        whole = source.detach() if world.rank() == first else source.new_empty(0, dtype=form.dtype)
        return wrap(crossings.owned(move(whole, holder, form.sharding), form, source), form)

    return crossings.cross(tensor, forward, lambda grad: grad.to(device))


def _as_weights(held: dict[int, torch.Tensor], converted: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The converted parameters: the same objects where torch allows it, since others may refer to them."""
    weights: dict[int, torch.Tensor] = {}
    replaced = {}
    for key, old in held.items():
        if converted[key] is old or not isinstance(old, torch.nn.Parameter):
            continue
        new = torch.nn.Parameter(converted[key], old.requires_grad)
        vars(new).update({name: value for name, value in vars(old).items() if name != "_part"})
        old.grad = None
        try:
            torch.utils.swap_tensors(old, new)
            weights[key] = old
        except RuntimeError:  # a graph or a view still uses it
            weights[key] = replaced[key] = new
    # An optimizer left with the old objects would go on without a word, and train nothing.
    for optimizer in gc.get_objects() if replaced else ():
        if issubclass(type(optimizer), torch.optim.Optimizer):
            for group in getattr(optimizer, "param_groups", ()):
                for position, old in enumerate(group["params"]):
                    if id(old) in replaced:
                        group["params"][position] = replaced[id(old)]
                        optimizer.state[replaced[id(old)]] = optimizer.state.pop(old, {})
    return weights


def _joined(
    facts: dict[int, tuple[tuple[int, ...], torch.dtype]], placement: Placement, sbp: tuple[Sbp, ...]
) -> Layout:
    """The layout that has these pieces."""
    first_shape, first_dtype = facts[placement.flat[0]]
    even = Layout.of(placement, sbp, first_shape)
    extents: dict[int, list[int]] = {dim: [0] * len(cut) for dim, cut in even.cuts.items()}
    if all(len(shape) == len(first_shape) for shape, _ in facts.values()):
        for rank, dim in itertools.product(placement.flat, extents):
            extents[dim][even.piece_index(dim, placement.coordinate(rank) or ())] = facts[rank][0][dim]
    shape = [sum(extents[dim]) if dim in extents else size for dim, size in enumerate(first_shape)]
    layout = Layout.of(placement, sbp, shape, extents)
    if any(fact != (layout.piece_shape(rank), first_dtype) for rank, fact in facts.items()):
        pieces = ", ".join(f"rank {rank}: {describe(dtype, shape)}" for rank, (shape, dtype) in facts.items())
        raise LayoutError(
            f"from_local() cannot join these pieces as {sbp}: {pieces}. "
            "They must have one dtype, and may differ in size only along a split dimension."
        )
    return layout

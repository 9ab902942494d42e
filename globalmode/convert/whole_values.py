"""`to_global` and `gather`: between whole values and global tensors, also in modules and containers."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import swapping
from globalmode.comm import startup, world
from globalmode.containers import map_tensors, named_leaves
from globalmode.convert import aliases, in_place, optimizer_state
from globalmode.convert.contents import Item, collect
from globalmode.convert.survey import Fact, Survey, Target, agree
from globalmode.dispatch import GlobalTensor, placed_weights, redistribute, savers
from globalmode.engine import commands
from globalmode.layouts import Layout, Placement, naming
from globalmode.sbp import Sbp, broadcast, split
from globalmode.tensor import strides
from globalmode.tensor.metadata import move_to_shared_memory
from globalmode.tensor.rng_states import is_rng_state
from globalmode.tensor.sharding import Sharding, all_ranks, everywhere
from globalmode.tensor.spec import TensorSpec, can_be_global, make_spec
from globalmode.tensor.validation import checked

T = TypeVar("T")


def to_global(
    value: T, placement: Placement | None = None, sbp: object = None, *, grad_sbp: object = None
) -> T:
    """A tensor, a module, a diffusers pipeline or nested containers of them, laid out on `placement`.

    Each plain tensor is the *whole* value, and that of the placement's first rank is taken. So this cures
    tensors that differ between ranks, and the other ranks may pass meta tensors. Inside modules and
    containers, tensors are matched by name, and one that lacks the split dimension is broadcast. By default
    plain tensors are broadcast to all ranks, and global ones keep their placement or sbp. With `grad_sbp`,
    gradients go back through the conversion in that layout.

    A module is converted in place and returned. Its parameters and buffers stay the same objects, with
    their hooks, gradients and attributes, and those that share memory go on doing so. It then takes its
    inputs from whatever ranks they are on.
    """
    with naming("to_global"), _torch.no_torch_function():
        if isinstance(value, Placement | Sbp):
            raise TypeError(
                f"to_global() takes the value first, not {value!r}: to_global(x, placement, sbp)."
            )
        where = None if placement is None else checked(placement)
        target = Target(where, sbp, isinstance(value, Tensor), grad_sbp)
        if sbp is not None and where is not None:
            Layout.of(where, target._replace(is_lone=False).entries(sbp, where, ndim=0), ())
        startup.start()
        items, modules = collect(value)
        if grad_sbp is not None and modules:
            raise TypeError(
                "to_global() takes no grad_sbp for a module: a weight's gradient has the weight's layout."
            )
        results = convert(items, modules, target)
        return map_tensors(lambda tensor: results[id(tensor)], value)  # type: ignore[no-any-return]


def convert(items: list[Item], modules: dict[str, nn.Module], target: Target) -> dict[int, Tensor]:
    """Each item's new tensor, by the id of the old. Modules are given theirs."""
    survey = agree(items, modules, target)
    results, replaced = _convert_leaves_of_modules(items, survey, target)
    for item, fact in zip(items, survey.facts):
        if id(item.tensor) not in results:
            results[id(item.tensor)] = _converted(item.tensor, fact, target)
        result = results[id(item.tensor)]
        for table, name in item.slots if result is not item.tensor else ():
            table[name] = result
        if item.slots and isinstance(result, GlobalTensor) and placed_weights.saves_memory(result):
            placed_weights.mark(result)
            savers.serve_save_pretrained()
            optimizer_state.keep_beside_weights()
    in_place.update_holders(modules.values(), replaced)
    return results


def gather(value: T) -> T:
    """Whole, plain tensors on every rank, also inside containers. Other values pass through."""
    if isinstance(value, GlobalTensor):
        return redistribute.gathered(value)  # type: ignore[return-value]
    spread = {id(leaf): leaf for _, leaf in named_leaves(value) if isinstance(leaf, GlobalTensor)}
    wholes = {key: redistribute.gathered(tensor) for key, tensor in spread.items()}
    return map_tensors(lambda tensor: wholes.get(id(tensor), tensor), value)  # type: ignore[no-any-return]


def _converted(tensor: Tensor, fact: Fact | None, target: Target) -> Any:
    if isinstance(tensor, GlobalTensor) and target.stores:
        return redistribute.resharded(tensor, _sliced(tensor.placement, tensor.shape, tensor.stride()))
    if isinstance(tensor, GlobalTensor):
        where = target.placement or tensor.placement
        sbp = None if target.sbp is None else target.entries(target.sbp, where, tensor.ndim)
        return tensor.to_global(
            target.placement, sbp, grad_sbp=_grad_sbp(target, tensor.placement, tensor.ndim)
        )
    if fact is None:
        return tensor
    where = target.placement or all_ranks(fact.device_type)
    if fact.stays_plain:
        sharding = everywhere(fact.device_type if is_rng_state(tensor) else where.type, fact.shape)
    elif target.stores:
        sharding = _sliced(where, fact.shape, fact.stride)
    else:
        sharding = Sharding(Layout.of(where, target.entries(target.sbp, where, len(fact.shape)), fact.shape))
    result = _scatter(tensor, fact, target.first, make_spec(sharding, fact.dtype, fact.stride))
    if fact.stays_plain:
        return commands.read(result)
    if target.grad_sbp is None:
        return result
    return result.to_global(grad_sbp=_grad_sbp(target, where, result.ndim))


def _sliced(placement: Placement, shape: Sequence[int], stride: Sequence[int]) -> Sharding:
    """Cut along the outermost dimension in memory that has a row for every rank, or else the longest."""
    ranks = len(placement.flat)
    dim = max(range(len(shape)), key=lambda dim: (min(shape[dim], ranks), stride[dim]))
    return Sharding(Layout.of(placement, [split(dim)] * placement.ndim, shape)).stored()


def _grad_sbp(target: Target, placement: Placement, ndim: int) -> tuple[Sbp, ...] | None:
    return None if target.grad_sbp is None else target.entries(target.grad_sbp, placement, ndim)


def _scatter(tensor: Tensor, fact: Fact, first: int, spec: TensorSpec) -> GlobalTensor:
    """The first rank's `tensor` in `spec`."""
    device = world.local_device(fact.device_type) if tensor.is_meta else tensor.device
    if tensor.is_meta:  # A backward pass needs a leaf like the first rank's, but never reads its memory.
        size = fact.shape if tensor.requires_grad and torch.is_grad_enabled() else (0,)
        tensor = torch.empty(size, dtype=fact.dtype, device=device, requires_grad=tensor.requires_grad)
    return redistribute.differentiable(
        tensor, lambda t: commands.scatter(t, first, spec), lambda grad: grad.to(device)
    )


def _convert_leaves_of_modules(
    items: list[Item], survey: Survey, target: Target
) -> tuple[dict[int, Tensor], list[tuple[Tensor, Tensor]]]:
    """Convert one at a time, so that memory holds one spare copy.

    Returns the new tensors by the id of the old, and (what it was, tensor) for those still held as they were.
    """
    if survey.in_place:
        torch.clear_autocast_cache()  # it would keep a weight from staying the same object
    results = {id(items[position].tensor): items[position].tensor for position in survey.in_place}
    groups = {position: group for group in survey.aliases for position in group.views}
    views: dict[int, Any] = {}
    replaced = []
    for position in survey.in_place:
        item, fact = items[position], survey.facts[position]
        tensor = item.tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if position in groups and position not in views:
                views |= _converted_together(tensor, fact, groups[position], target)
            source: Any = tensor.detach()
            value = views[position] if position in groups else _converted(source, fact, target)
            if value is None or value is source:  # it has that layout already
                continue
            if isinstance(value, GlobalTensor) and fact is not None and tensor.is_cpu and tensor.is_shared():
                move_to_shared_memory(value)
            grad = _converted_gradient(tensor, fact, value, target)
            if target.stores and isinstance(grad, GlobalTensor) and (held := tensor.grad) is not None:
                grad = in_place.become(held, grad)[1] if held.is_leaf and _torch.base(held) is None else grad
            if not isinstance(value, GlobalTensor):
                tensor.data = value
            elif (
                fact is None and value.placement != source.placement and not isinstance(tensor, nn.Parameter)
            ):
                # As `Module.to` does with a buffer: another layer that shares it may be meant to stay.
                tensor = results[id(item.tensor)] = value.requires_grad_(tensor.requires_grad)
            else:
                former, tensor = in_place.become(tensor, value)
                results[id(item.tensor)] = tensor
                if former is item.tensor or swapping.is_in_use(former):
                    replaced.append((former, tensor))
            tensor.grad = grad
    return results, replaced


def _converted_together(
    member: Tensor, fact: Fact | None, group: aliases.Aliases, target: Target
) -> dict[int, Any]:
    """Tensors that share memory, as views of one global tensor."""
    base = member.detach()
    if fact is None or world.rank() == target.first:
        base = base.as_strided(*group.base)
    if fact is not None:
        fact = fact._replace(shape=group.base.shape, stride=group.base.stride)
    if not group.is_member and target.sbp is not None:  # a split of flat memory would cut through their rows
        target = target._replace(
            sbp=[broadcast] * (len(target.sbp) if isinstance(target.sbp, list | tuple) else 1)
        )
    root = _converted(base, fact, target)
    return {p: None if root is base else root.as_strided(*view).detach() for p, view in group.views.items()}


def _converted_gradient(tensor: Tensor, fact: Fact | None, value: Tensor, target: Target) -> Tensor | None:
    """The first rank's gradient, laid out as the converted `value` needs it."""
    grad = tensor.grad
    if grad is not None and not can_be_global(grad):
        return grad.to(value.device)
    is_global = isinstance(value, GlobalTensor)
    sharding = in_place.gradient_sharding(value) if is_global else everywhere(value.device.type, value.shape)
    if fact is None:
        return None if grad is None else redistribute.resharded(grad, sharding)
    if fact.grad_dtype is None:
        return None
    spec = make_spec(sharding, fact.grad_dtype, strides.dense(value.shape, value.stride()))
    result = _scatter(tensor.detach() if grad is None else grad, fact, target.first, spec)
    return result if is_global else commands.read(result)

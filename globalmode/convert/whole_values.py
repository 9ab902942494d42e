"""`to_global` and `gather`: between whole values and global tensors, also in modules and containers."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import swapping
from globalmode.comm import startup, world
from globalmode.containers import map_tensors, named_leaves
from globalmode.convert import aliases, in_place
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.engine import commands
from globalmode.errors import LayoutError
from globalmode.layouts import Layout, Placement, naming, sbp_tuple
from globalmode.sbp import Sbp, broadcast
from globalmode.tensor import strides
from globalmode.tensor.metadata import move_to_shared_memory
from globalmode.tensor.rng_states import is_rng_state
from globalmode.tensor.sharding import Sharding, all_ranks, everywhere
from globalmode.tensor.spec import TensorSpec, can_be_global, make_spec
from globalmode.tensor.validation import checked

T = TypeVar("T")


def to_global(value: T, placement: Placement | None = None, sbp: object = None) -> T:
    """A tensor, a module or nested containers of them, laid out on `placement`.

    Each plain tensor is the *whole* value, and that of the placement's first rank is taken, so this
    also cures tensors that differ between ranks. Inside modules and containers, tensors are matched by
    name, and one that lacks the split dimension is broadcast. By default plain tensors are broadcast to
    all ranks, and global ones keep their placement or sbp.

    A module is converted in place and returned. Its parameters and buffers stay the same objects, with
    their hooks, gradients and attributes, and those that share memory go on doing so.
    """
    with naming("to_global"), _torch.no_torch_function():
        if isinstance(value, Placement | Sbp):
            raise TypeError(
                f"to_global() takes the value first, not {value!r}: to_global(x, placement, sbp)."
            )
        target = _Target(None if placement is None else checked(placement), sbp, isinstance(value, Tensor))
        if sbp is not None and placement is not None:
            Layout.of(placement, target.entries(placement, ndim=0, must_fit=False), ())
        startup.start()
        items, modules = _collect(value)
        survey = _agree(items, target)
        results, replaced = _convert_leaves_of_modules(items, survey, target)
        for item, fact in zip(items, survey.facts):
            if not item.is_in_place:
                results[id(item.tensor)] = _converted(item.tensor, fact, target)
            if results.setdefault(id(item.tensor), item.tensor) is not item.tensor:
                for table, name in item.slots:
                    table[name] = results[id(item.tensor)]
        in_place.update_holders(modules, replaced)
        return map_tensors(lambda tensor: results[id(tensor)], value)  # type: ignore[no-any-return]


def gather(value: T) -> T:
    """Whole, plain tensors on every rank, also inside containers. Other values pass through."""
    if isinstance(value, GlobalTensor):
        return redistribute.gathered(value)  # type: ignore[return-value]
    spread = {id(leaf): leaf for _, leaf in named_leaves(value) if isinstance(leaf, GlobalTensor)}
    wholes = {key: redistribute.gathered(tensor) for key, tensor in spread.items()}
    return map_tensors(lambda tensor: wholes.get(id(tensor), tensor), value)  # type: ignore[no-any-return]


class _Target(NamedTuple):
    """The arguments of `to_global`."""

    placement: Placement | None
    sbp: object
    is_lone: bool

    @property
    def first(self) -> int:
        return 0 if self.placement is None or world.is_led else self.placement.flat[0]

    def entries(self, placement: Placement, ndim: int, must_fit: bool) -> tuple[Sbp, ...]:
        given = (broadcast,) * placement.ndim if self.sbp is None else sbp_tuple(self.sbp, placement)
        return tuple(e if must_fit or e.dim is None or -ndim <= e.dim < ndim else broadcast for e in given)


@dataclass
class _Item:
    """One tensor, under all the names that it has in the value."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)
    slots: list[tuple[Any, str]] = field(default_factory=list)
    """Where modules hold it."""
    is_in_place: bool = False

    @property
    def kind(self) -> str:
        if isinstance(self.tensor, GlobalTensor):
            return "global"
        is_opaque = bool(self.slots) and swapping.has_own_dispatch(type(self.tensor))  # quantized, say
        return "plain" if can_be_global(self.tensor) and not is_opaque else "not dense"


class _Fact(NamedTuple):
    """What the other ranks have to know of one of the first rank's plain tensors."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    stays_plain: bool = False
    grad_dtype: torch.dtype | None = None
    """If it is a module's and has a gradient."""


class _Survey(NamedTuple):
    facts: list[_Fact | None]
    aliases: list[aliases.Aliases]


def _collect(value: object) -> tuple[list[_Item], list[nn.Module]]:
    """The tensors in the order of their names, which is the same on all ranks, and the modules."""
    found: list[tuple[str, Tensor, Any]] = []
    modules: list[nn.Module] = []
    for path, leaf in named_leaves(value):
        if isinstance(leaf, Tensor):
            found.append((path, leaf, None))
        elif isinstance(leaf, nn.Module):
            modules += leaf.modules()
            found += _held_by(leaf, path)
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    items: dict[int, _Item] = {}
    for name, tensor, slot in sorted(found, key=lambda entry: entry[0]):
        if isinstance(tensor, dtensor):
            raise TypeError(f"to_global() cannot take value{name}, a DTensor. Use gm.from_dtensor() for it.")
        item = items.setdefault(id(tensor), _Item(tensor))
        item.names.append(f"value{name}")
        if slot is not None:
            item.slots.append(slot)
            item.is_in_place = tensor.is_leaf and item.kind != "not dense"
    return list(items.values()), modules


def _held_by(module: nn.Module, path: str) -> Iterator[tuple[str, Tensor, Any]]:
    for inner, child in module.named_modules(remove_duplicate=False):
        prefix = f"{path}.{inner}" if inner else path
        for table in _torch.own_tensors(child):
            yield from ((f"{prefix}.{name}", t, (table, name)) for name, t in table.items() if t is not None)


def _agree(items: list[_Item], target: _Target) -> _Survey:
    """The first rank's survey. If the ranks' arguments differ, all raise, before anything has changed."""
    held = {position: item.tensor for position, item in enumerate(items) if item.is_in_place}
    survey = _Survey([_fact(item, target) for item in items], [])
    may_alias = {p: t for p, t in held.items() if (fact := survey.facts[p]) is None or not fact.stays_plain}
    survey.aliases.extend(aliases.find(may_alias))
    contents = {" = ".join(item.names): item.kind for item in items}
    own = f"placement={target.placement}, sbp={_spelled(target.sbp)}", contents
    if not world.is_led and any(item.kind != "global" for item in items):
        answers = commands.exchange((*own, survey if world.rank() == target.first else None))
    else:
        answers = [(*own, survey)]
    for rank, (arguments, others, _) in enumerate(answers):
        if arguments != answers[0][0]:
            raise LayoutError(
                f"to_global() got {answers[0][0]} on rank 0, but {arguments} on rank {rank}. "
                "Pass the same on every rank."
            )
        if others != answers[0][1]:
            name = min(name for name, _ in others.items() ^ answers[0][1].items())
            raise LayoutError(
                f"to_global() got tensors that do not match: {name} is "
                f"{answers[0][1].get(name, 'missing')} on rank 0 and {others.get(name, 'missing')} on "
                f"rank {rank}. Pass the same structure on every rank."
            )
    first: _Survey = next(survey for *_, survey in answers if survey is not None)
    return first


def _spelled(sbp: object) -> str:
    return str(tuple(sbp) if isinstance(sbp, list | tuple) else sbp if sbp is None else (sbp,))


def _fact(item: _Item, target: _Target) -> _Fact | None:
    tensor = item.tensor
    if item.kind != "plain":
        return None
    has_own_ops = item.is_in_place and swapping.has_own_function(type(tensor))
    grad = tensor.grad if item.is_in_place else None
    return _Fact(
        tuple(tensor.shape),
        strides.dense(tensor.shape, tensor.stride()),
        tensor.dtype,
        tensor.device.type,
        stays_plain=has_own_ops or (is_rng_state(tensor) and not target.is_lone),
        grad_dtype=grad.dtype if grad is not None and can_be_global(grad) else None,
    )


def _converted(tensor: Tensor, fact: _Fact | None, target: _Target) -> Any:
    if isinstance(tensor, GlobalTensor):
        where = target.placement or tensor.placement
        sbp = None if target.sbp is None else target.entries(where, tensor.ndim, target.is_lone)
        return tensor.to_global(target.placement, sbp)
    if fact is None:
        return tensor
    where = target.placement or all_ranks(fact.device_type)
    if fact.stays_plain:
        sharding = everywhere(fact.device_type if is_rng_state(tensor) else where.type, fact.shape)
    else:
        sharding = Sharding(
            Layout.of(where, target.entries(where, len(fact.shape), target.is_lone), fact.shape)
        )
    result = _scatter(tensor, target.first, make_spec(sharding, fact.dtype, fact.stride))
    return commands.read(result) if fact.stays_plain else result


def _scatter(tensor: Tensor, first: int, spec: TensorSpec) -> GlobalTensor:
    """The first rank's `tensor` in `spec`."""
    device = tensor.device
    return redistribute.differentiable(
        tensor, lambda t: commands.scatter(t, first, spec), lambda grad: grad.to(device)
    )


def _convert_leaves_of_modules(
    items: list[_Item], survey: _Survey, target: _Target
) -> tuple[dict[int, Tensor], list[tuple[Tensor, Tensor]]]:
    """Convert one at a time, so that memory holds one spare copy.

    Returns the new tensors by the id of the old, and (what it was, tensor) for those still held as they were.
    """
    if any(item.is_in_place for item in items):
        torch.clear_autocast_cache()  # it would keep a weight from staying the same object
    results = {}
    groups = {position: group for group in survey.aliases for position in group.views}
    views: dict[int, Any] = {}
    replaced = []
    for position, (item, fact) in enumerate(zip(items, survey.facts)):
        tensor = item.tensor
        if not item.is_in_place:
            continue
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
    member: Tensor, fact: _Fact | None, group: aliases.Aliases, target: _Target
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


def _converted_gradient(tensor: Tensor, fact: _Fact | None, value: Tensor, target: _Target) -> Tensor | None:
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
    result = _scatter(tensor.detach() if grad is None else grad, target.first, spec)
    return result if is_global else commands.read(result)

"""What the ranks tell each other before `to_global` changes anything. The first rank's tensors decide."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from globalmode._torch import swapping
from globalmode.comm import gpus, world
from globalmode.convert import aliases
from globalmode.convert.contents import Item
from globalmode.convert.local_pieces import are_alike, summary
from globalmode.engine import commands
from globalmode.errors import LayoutError
from globalmode.layouts import Placement, sbp_tuple
from globalmode.sbp import Sbp, broadcast
from globalmode.tensor import strides
from globalmode.tensor.rng_states import is_rng_state
from globalmode.tensor.spec import can_be_global


class Target(NamedTuple):
    """The arguments of `to_global`."""

    placement: Placement | None
    sbp: object
    is_lone: bool
    grad_sbp: object = None
    stores: bool = False
    """Whether the tensors are weights, of which each rank is to store a slice."""

    @property
    def first(self) -> int:
        return 0 if self.placement is None or world.is_led else self.placement.flat[0]

    def entries(self, sbp: object, placement: Placement, ndim: int) -> tuple[Sbp, ...]:
        """`sbp` for one tensor. Among several, one that lacks the split dimension is broadcast."""
        given = (broadcast,) * placement.ndim if sbp is None else sbp_tuple(sbp, placement)
        return tuple(
            e if self.is_lone or e.dim is None or -ndim <= e.dim < ndim else broadcast for e in given
        )


class Fact(NamedTuple):
    """What the other ranks have to know of one of the first rank's plain tensors."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    stays_plain: bool = False
    grad_dtype: torch.dtype | None = None
    """If it is a module's and has a gradient."""


class Survey(NamedTuple):
    facts: list[Fact | None]
    in_place: list[int]
    """The positions of the modules' leaves, which are to stay the same objects."""
    aliases: list[aliases.Aliases]


class _Answer(NamedTuple):
    arguments: str
    kinds: dict[str, str]
    summaries: dict[str, Any]
    """Of the tensors that someone might have taken for this rank's pieces."""
    survey: Survey | None


def agree(items: list[Item], modules: dict[str, nn.Module], target: Target) -> Survey:
    """The first rank's survey. If the ranks' arguments differ, all raise, before anything has changed."""
    is_alone = world.is_led or world.world_size() == 1 or all(item.kind == "global" for item in items)
    own = _Answer(
        f"placement={target.placement}, sbp={_entries(target.sbp)}"
        + ("" if target.grad_sbp is None else f", grad_sbp={_entries(target.grad_sbp)}"),
        {" = ".join(item.names): item.kind for item in items},
        {} if is_alone else _summaries(items, target),
        _survey(items, target) if is_alone or world.rank() == target.first else None,
    )
    answers: list[_Answer] = [own] if is_alone else commands.exchange(own)
    for rank, answer in enumerate(answers):
        if answer.arguments != answers[0].arguments:
            raise LayoutError(
                f"to_global() got {answers[0].arguments} on rank 0, but {answer.arguments} on rank {rank}. "
                "Pass the same on every rank."
            )
    first = answers[0 if is_alone else target.first]
    for rank, answer in enumerate(answers):
        _compare_kinds(answers[0].kinds, answer.kinds, rank)
    lacking = [name for name, kind in first.kinds.items() if kind == "meta"]
    for rank, name in itertools.product(range(len(answers)), lacking):
        if answers[rank].kinds[name] != "meta":
            raise LayoutError(
                f"to_global() takes the values of the placement's first rank, {target.first}, where {name} "
                f"is on the meta device. Load it there, and not only on rank {rank}."
            )
    if lacking and modules:
        warnings.warn(
            f"to_global() leaves {lacking[0]} as it is, since it is on the meta device on every rank. Load "
            f"the weights on rank {target.first} before the call.",
            stacklevel=4,
        )
    _warn_of_pieces(answers, first, target)
    if any(answer.kinds != first.kinds for answer in answers):
        _catch_up(modules, target.first)
    assert first.survey is not None
    return first.survey


def _entries(sbp: object) -> tuple[object, ...] | None:
    return tuple(sbp) if isinstance(sbp, list | tuple) else None if sbp is None else (sbp,)


def _compare_kinds(ours: dict[str, str], theirs: dict[str, str], rank: int) -> None:
    for name in sorted({name for name, _ in ours.items() ^ theirs.items()}):
        if {ours.get(name), theirs.get(name)} != {"plain", "meta"}:
            raise LayoutError(
                f"to_global() got tensors that do not match: {name} is {ours.get(name, 'missing')} on rank 0 "
                f"and {theirs.get(name, 'missing')} on rank {rank}. Pass the same structure on every rank, "
                "with the same weights tied."
            )


def _survey(items: list[Item], target: Target) -> Survey:
    facts = [_fact(item, target) if item.kind == "plain" else None for item in items]
    in_place = [
        at for at, item in enumerate(items) if item.is_modules_leaf and item.kind in ("plain", "global")
    ]
    may_alias = {at: items[at].tensor for at in in_place if not getattr(facts[at], "stays_plain", False)}
    return Survey(facts, in_place, aliases.find(may_alias))


def _fact(item: Item, target: Target) -> Fact:
    tensor = item.tensor
    has_own_ops = item.is_modules_leaf and swapping.has_own_function(type(tensor))
    grad = tensor.grad if item.is_modules_leaf else None
    return Fact(
        tuple(tensor.shape),
        strides.dense(tensor.shape, tensor.stride()),
        tensor.dtype,
        tensor.device.type,
        stays_plain=has_own_ops or (is_rng_state(tensor) and not target.is_lone),
        grad_dtype=grad.dtype if grad is not None and can_be_global(grad) else None,
    )


def _summaries(items: list[Item], target: Target) -> dict[str, Any]:
    """A module's weights are left out: they differ wherever it was built unseeded, which this call cures."""
    has_pieces = any(entry != broadcast for entry in _entries(target.sbp) or ())
    ranks = range(world.world_size()) if target.placement is None else target.placement.flat
    if not has_pieces or len(ranks) == 1 or world.rank() not in ranks:
        return {}
    return {
        item.names[0]: (tuple(item.tensor.shape), summary(item.tensor, is_exact=item.tensor.is_cpu))
        for item in items
        if item.kind == "plain" and not item.slots and not is_rng_state(item.tensor)
    }


def _warn_of_pieces(answers: list[_Answer], first: _Answer, target: Target) -> None:
    """OneFlow's `to_global` joins the ranks' tensors. Ours drops all but the first."""
    for rank, answer in enumerate(answers):
        for name, (shape, values) in answer.summaries.items():
            if shape != first.summaries[name][0] or not are_alike(values, first.summaries[name][1]):
                warnings.warn(
                    f"to_global() got a different {name} on ranks {target.first} and {rank}, and takes that "
                    f"of rank {target.first} as the whole tensor. If each rank has a piece, use "
                    "gm.from_local(piece, placement, sbp). If only the first has the value, pass a meta "
                    "tensor on the others.",
                    stacklevel=5,
                )
                return


def _catch_up(modules: dict[str, nn.Module], first: int) -> None:
    """Give the ranks that built on the meta device what else building has left on the first rank.

    That is the state of torch's generators, and tensors that a module holds as ordinary attributes.
    """
    attributes = {
        f"{path}.{name}": (vars(module), name)
        for path, module in modules.items()
        for name, value in vars(module).items()
        if type(value) is Tensor
    }
    lacking = [key for key, (table, name) in attributes.items() if table[name].is_meta]
    wanted = {key for keys in commands.exchange(lacking) for key in keys}
    own = None
    if world.rank() == first:
        held = {key: table[name] for key, (table, name) in attributes.items() if key in wanted}
        values = {key: (t.detach().cpu(), t.device.type) for key, t in held.items() if not t.is_meta}
        own = torch.get_rng_state(), gpus.random_state(), values
    on_cpu, on_gpu, values = commands.exchange(own)[first]
    torch.set_rng_state(on_cpu)
    gpus.set_random_state(on_gpu)
    for key in values.keys() & lacking:
        (table, name), (value, device_type) = attributes[key], values[key]
        table[name] = value.to(world.local_device(device_type))

"""Running an op on pieces, as its rule allows. Each decision is made once and cached as a `Step`."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.comm import tracing, world
from globalmode.dispatch import arguments, tape
from globalmode.dispatch.arguments import Args, Kwargs, replaced, substituted
from globalmode.dispatch.cache import Cache
from globalmode.dispatch.choice import Choice, choose
from globalmode.dispatch.results import UnknownResults, Whole, infer
from globalmode.dispatch.whole import run_whole
from globalmode.errors import LayoutError
from globalmode.layouts import Layout, Placement
from globalmode.rules import Rule, find_rule
from globalmode.tensor.base import GlobalTensor, wrap
from globalmode.tensor.form import Form, broadcast_form, can_be_global, form_of
from globalmode.tensor.sharding import Sharding, all_ranks, move

DECOMPOSITIONS: dict[Op, Callable[..., Any]] = {}
"""See `globalmode.dispatch.decompositions`."""

_STEPS: Cache[tuple[Any, ...], "Step"] = Cache()


@dataclass(eq=False, slots=True)
class Step:
    """How to run one op on operands of given forms. Without `targets`, it runs whole on every rank."""

    sources: Sequence[Sharding] = ()
    targets: Sequence[Sharding | None] | None = None  # None for an operand that is used as it is
    choice: Choice | None = None
    results: Any = None  # the result with a Form, or a written operand's position, in place of each tensor
    written: Sequence[int] = ()
    positions: Sequence[int] | None = None  # of the operands among the arguments, if none is in a list
    resized: Kwargs = field(default_factory=dict)
    is_idle: bool = False  # this rank has no part in the op
    is_free: bool = False  # no rank sends anything
    is_fallback: bool = False
    may_decompose: bool = False
    work: tuple[int, int, bool] | None = None

    def run(self, op: Op, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        if self.work is not None and tracing.listeners:
            tracing.record_work(*self.work)
        if self.is_fallback:
            tracing.record_fallback(str(op))
        if self.targets is None:
            return run_whole(op, args, kwargs)
        pieces = self.pieces(tensors)
        result = None
        if not self.is_idle:
            if self.positions is None:
                new_args, new_kwargs = substituted(args, kwargs, pieces)
            else:
                new_args, new_kwargs = list(args), dict(kwargs)
                for position, piece in zip(self.positions, pieces):
                    new_args[position] = piece
            if self.resized:
                new_args, new_kwargs = arguments.overridden(op, new_args, new_kwargs, self.resized)
            result = op(*new_args, **new_kwargs)
        for position in self.written:
            tensor, target = tensors[position], self.targets[position]
            assert isinstance(tensor, GlobalTensor)
            if target is None:
                tensor._part.written()
            else:
                tensor._part.assign(pieces[position], target)
        if self.results is _FROM_PIECES:
            return self._wrap_by_rule(result)
        return _wrap(self.results, result, tensors)

    def pieces(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        assert self.targets is not None
        pieces = []
        for position, (tensor, target) in enumerate(zip(tensors, self.targets)):
            if type(tensor) is not GlobalTensor:
                pieces.append(
                    tensor if target is None or self.is_idle else move(tensor, self.sources[position], target)
                )
            elif target is None:
                pieces.append(tensor._part.read())
            elif position in self.written:
                pieces.append(tensor._part.moved(target).clone())
            else:
                pieces.append(tensor._part.moved(target))
        return pieces

    def _wrap_by_rule(self, result: Any) -> Any:
        """For an op with no fake implementation: the pieces' shapes, with their factors made whole."""
        choice = self.choice
        assert choice is not None
        found = arguments.operands([result])
        if [piece.ndim for piece in found] != [len(dims) for dims in choice.rule.outputs]:
            shapes = [list(piece.shape) for piece in found]
            raise LayoutError(
                f"{choice.rule} does not fit results of shapes {shapes}. Correct the op's rule."
            )
        positions = iter(range(len(found)))

        def wrapped(piece: Tensor) -> Tensor:
            position = next(positions)
            dims = choice.rule.outputs[position]
            shape = [
                sum(choice.cuts[n].extents) if n in choice.cuts else size
                for n, size in zip(dims, piece.shape)
            ]
            form = form_of(choice.result(position, shape, piece.device.type), piece.dtype)
            return wrap(form.conform(piece), form)

        return replaced(result, wrapped)


_FROM_PIECES = object()


def _wrap(template: Any, result: Any, tensors: Sequence[Tensor]) -> Any:
    kind = type(template)
    if kind is Form:
        return wrap(template.empty().zero_() if result is None else template.conform(result), template)
    if kind is _Operand:
        return tensors[template.position]
    if kind is tuple or kind is list:
        return kind(
            [_wrap(item, None if result is None else result[i], tensors) for i, item in enumerate(template)]
        )
    return template


@dataclass(frozen=True)
class _Operand:
    position: int


def compute(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run any op that is not a view, a factory or a random draw."""
    step, tensors = decide(op, args, kwargs)
    if step.may_decompose:
        tape.mark(op)
        full_args, full_kwargs = arguments.with_defaults(op, args, kwargs)
        result = DECOMPOSITIONS[op](*full_args, **full_kwargs)
        if result is not NotImplemented:
            return result
    result = step.run(op, args, kwargs, tensors)
    if tape.current.tape is not None:
        tape.current.tape.append(tape.Entry(op, args, kwargs, step, result))
    return result


def decide(op: Op, args: Args, kwargs: Kwargs) -> tuple[Step, list[Tensor]]:
    key: list[Any] = [op, torch.get_default_dtype(), *kwargs]
    tensors: list[Tensor] = []
    any_number = _takes_any_number(op)
    arguments.describe_into(key, args, tensors, any_number)
    if kwargs:
        arguments.describe_into(key, kwargs.values(), tensors, any_number)
    frozen = tuple(key)
    step = _STEPS.get(frozen)
    if step is None:
        with _torch.untraced():
            step = _STEPS.keep(frozen, _plan(op, args, kwargs, tensors))
    return step, tensors


@cache
def _takes_any_number(op: Op) -> bool:
    return torch.Tag.pointwise in op.tags or arguments.name_of(op) in ("fill", "fill_", "masked_fill_")


def _plan(op: Op, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Step:
    placement = arguments.shared_placement(op, tensors)
    written = arguments.written(op, args, kwargs)
    is_whole = all(t._part.form.layout.is_broadcast for t in tensors if isinstance(t, GlobalTensor))
    is_direct = all(t._part.is_direct for t in tensors if isinstance(t, GlobalTensor))
    is_everywhere = placement.same_ranks(all_ranks(placement.type))
    if not all(map(can_be_global, tensors)):
        return Step(is_fallback=not is_whole)
    forms = [t._part.form if isinstance(t, GlobalTensor) else broadcast_form(t, placement) for t in tensors]
    rule = _rule(op, args, kwargs, forms)
    whole = Step(
        written=written,
        is_free=is_whole and is_direct and is_everywhere,
        is_fallback=rule is None and not is_whole,
        may_decompose=op in DECOMPOSITIONS and not is_whole,
        work=(rule.flops, rule.flops, False) if rule is not None and rule.flops else None,
    )
    if not all(isinstance(tensors[position], GlobalTensor) for position in written):
        whole.is_fallback = False  # a plain tensor stays plain, so there is no other way to write to it
        return whole
    if is_everywhere and (is_whole or rule is None):
        return whole
    choice = None if rule is None else choose(rule, forms, placement, written)
    if is_everywhere and choice is not None and not any(choice.options):
        return whole
    try:
        results = _results(op, args, kwargs, forms, placement, choice, written)
    except UnknownResults:
        if op.namespace == "aten" or choice is None or written or not is_everywhere:
            whole.is_fallback = not is_whole
            return whole
        results = _FROM_PIECES

    wanted = [
        Sharding(Layout.whole(form.layout.placement, form.shape))
        if choice is None
        else choice.operand(i, form)
        for i, form in enumerate(forms)
    ]
    positions = [position for position, value in enumerate(args) if isinstance(value, Tensor)]
    is_indirect = [isinstance(t, GlobalTensor) and not t._part.is_direct for t in tensors]
    sizes = {} if choice is None else choice.sizes(world.rank())
    is_free = is_direct and all(form.sharding.is_free_to(target) for form, target in zip(forms, wanted))
    return Step(
        sources=[form.sharding for form in forms],
        targets=[
            t if t != f.sharding or indirect else None for t, f, indirect in zip(wanted, forms, is_indirect)
        ],
        choice=choice,
        results=results,
        positions=positions if len(positions) == len(tensors) else None,
        written=written,
        resized=rule.resize(sizes) if rule is not None and rule.resize is not None and sizes else {},
        is_idle=world.rank() not in placement or (0 in sizes.values() and results is not _FROM_PIECES),
        is_free=is_free,
        is_fallback=whole.is_fallback,
        may_decompose=whole.may_decompose and not is_free,
        work=_work(choice, sizes),
    )


def _rule(op: Op, args: Args, kwargs: Kwargs, forms: Sequence[Form]) -> Rule | None:
    meta_args, meta_kwargs = substituted(args, kwargs, [form.meta() for form in forms])
    try:
        rule = find_rule(op, *arguments.with_defaults(op, meta_args, meta_kwargs))
        return None if rule is None else rule.bind([form.shape for form in forms])
    except Exception:
        if op.namespace != "aten":
            raise
        return None  # the arguments are wrong, and running the op whole gives torch's own error


def _results(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    forms: Sequence[Form],
    placement: Placement,
    choice: Choice | None,
    written: Sequence[int],
) -> Any:
    returns = _torch.schema(op).returns
    if not returns and written:
        return None
    if len(returns) == 1 == len(written) and returns[0].alias_info is not None:
        return _Operand(written[0])
    if any(result.alias_info is not None for result in returns):
        raise UnknownResults
    positions = itertools.count()

    def form(whole: Whole) -> Form:
        position = next(positions)
        if choice is None:
            sharding = Sharding(Layout.whole(placement.with_type(whole.device_type), whole.shape))
            return form_of(sharding, whole.dtype, whole.stride)
        sharding = choice.result(position, whole.shape, whole.device_type)
        return form_of(sharding, whole.dtype, whole.stride, choice.is_lopsided(position))

    return replaced(infer(op, args, kwargs, forms, choice), form, Whole)


def _work(choice: Choice | None, sizes: dict[str, int]) -> tuple[int, int, bool] | None:
    if choice is None or not choice.rule.flops:
        return None
    totals = [sum(cut.extents) for cut in choice.cuts.values()]
    own = choice.rule.flops * math.prod(sizes.values()) // max(math.prod(totals), 1)
    is_split = any(max(cut.extents) < sum(cut.extents) for cut in choice.cuts.values())
    return choice.rule.flops, own if world.rank() in choice.placement else 0, is_split

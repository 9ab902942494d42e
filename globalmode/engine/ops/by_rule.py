"""Running an op on pieces, as its rule allows: box the operands, call the kernel, wrap the results."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode import _torch, arguments
from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, replaced, substituted
from globalmode.comm import agreement, objects, tracing, world
from globalmode.engine import alignment, half_sums, op_log, value_checks
from globalmode.engine.decompositions import DECOMPOSITIONS
from globalmode.engine.ops.fallback import run_whole
from globalmode.engine.propagation.decisions import FROM_PIECES, Decision, Operand, decide, replicated_spec
from globalmode.engine.propagation.results import ResultMeta
from globalmode.errors import LayoutError
from globalmode.layouts import Placement
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.half_terms import has_terms, terms_of, wrap_rounded, write_back
from globalmode.tensor.pieces import mark_written, piece_in, piece_of, write
from globalmode.tensor.resharding import reshard
from globalmode.tensor.spec import TensorSpec, make_spec
from globalmode.tensor.wrapping import wrap


def compute(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run any op that is not a view, a factory or a random draw."""
    decision, tensors = decide(op, args, kwargs)
    if decision.may_decompose:
        op_log.mark(op)
        full_args, full_kwargs = arguments.with_defaults(op, args, kwargs)
        try:
            result = DECOMPOSITIONS[op](*full_args, **full_kwargs)
        except Exception as error:
            agreement.raise_everywhere(error)
        if result is not NotImplemented:
            if decision.checks_values:
                value_checks.make()
            return result
    # One process rounds a sum before the next op reads it. Gradients wait for their buckets instead.
    may_round = decision.half_terms and not decision.written and not _torch.in_backward()
    if may_round and any(map(has_terms, tensors)):
        op_log.mark(op)
        return compute(op, *substituted(args, kwargs, map(half_sums.rounded, tensors)))
    result = run(decision, op, args, kwargs, tensors)
    if op_log.current.log is not None:
        op_log.current.log.append(op_log.LoggedOp(op, args, kwargs, decision))
    return result


def run(decision: Decision, op: Op, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
    if decision.work is not None and tracing.listeners:
        tracing.record_work(*decision.work)
    if decision.is_fallback:
        tracing.record_fallback(str(op))
    if decision.targets is None:
        return run_whole(op, args, kwargs)
    try:
        pieces = _pieces(decision, tensors)
        result = None if decision.is_idle else _on_pieces(decision, op, args, kwargs, pieces)
    except Exception as error:
        agreement.raise_everywhere(error)
    if decision.checks_values:
        value_checks.make()
    for position in decision.written:
        tensor, target = tensors[position], decision.targets[position]
        assert isinstance(tensor, GlobalTensor)
        if position in decision.half_terms:
            write_back(tensor, pieces[position])
        elif target is None:
            mark_written(tensor)
        else:
            write(tensor, pieces[position], target)
    if decision.results is FROM_PIECES:
        return _wrap_by_rule(decision, result)
    if decision.reports_to is not None and agreement.is_in_step():
        return _wrap(_reported(result, decision.reports_to), result, tensors, is_wide=False)
    return _wrap(decision.results, result, tensors, decision.widens)


def _on_pieces(decision: Decision, op: Op, args: Args, kwargs: Kwargs, pieces: Sequence[Tensor]) -> Any:
    new_kwargs = kwargs
    if decision.positions is None:
        new_args, new_kwargs = substituted(args, kwargs, pieces)
    else:
        new_args = list(args)
        for position, piece in zip(decision.positions, pieces):
            new_args[position] = piece
    if decision.resized:
        new_args, new_kwargs = arguments.overridden(op, new_args, new_kwargs, decision.resized)
    if decision.needs_alignment:
        new_args = alignment.aligned(op, new_args)
    return half_sums.in_float32(op, new_args, new_kwargs) if decision.widens else op(*new_args, **new_kwargs)


def _pieces(decision: Decision, tensors: Sequence[Tensor]) -> list[Tensor]:
    assert decision.targets is not None
    pieces = []
    for position, (tensor, target) in enumerate(zip(tensors, decision.targets)):
        if not isinstance(tensor, GlobalTensor):
            pieces.append(
                tensor
                if target is None or decision.is_idle
                else reshard(tensor, decision.sources[position], target)
            )
        elif target is None:
            pieces.append(terms_of(tensor) if position in decision.half_terms else piece_of(tensor))
        elif position in decision.written:
            pieces.append(piece_in(tensor, target).clone())
        else:
            pieces.append(piece_in(tensor, target))
    return pieces


def _wrap_by_rule(decision: Decision, result: Any) -> Any:
    """For an op with no fake implementation: the pieces' shapes, with split factors at their full size."""
    strategy = decision.strategy
    assert strategy is not None
    found = arguments.operands([result])
    own = strategy.sizes(world.rank())
    if [piece.ndim for piece in found] != [len(dims) for dims in strategy.rule.outputs] or any(
        own.get(name, size) != size
        for p, dims in zip(found, strategy.rule.outputs)
        for name, size in zip(dims, p.shape)
    ):
        shapes = [list(piece.shape) for piece in found]
        raise LayoutError(f"{strategy.rule} does not fit results of shapes {shapes}. Correct the op's rule.")
    positions = iter(range(len(found)))

    def wrapped(piece: Tensor) -> Tensor:
        position = next(positions)
        dims = strategy.rule.outputs[position]
        shape = [
            sum(strategy.cuts[n].extents) if n in strategy.cuts else size
            for n, size in zip(dims, piece.shape)
        ]
        spec = make_spec(strategy.result(position, shape, piece.device.type), piece.dtype)
        return wrap(spec.conform(piece), spec)

    return replaced(result, wrapped)


def _reported(result: Any, placement: Placement) -> Any:
    """The specs of the results of an op without a rule, as the first of the ranks that ran it found them.

    A fake kernel can only guess some, such as the size of a recurrent layer's workspace.
    """
    found = replaced(
        result, lambda t: ResultMeta(t.shape, strides.dense(t.shape, t.stride()), t.dtype, t.device.type)
    )
    metas = objects.broadcast_object(found, source=placement.flat[0])
    return replaced(metas, lambda meta: replicated_spec(meta, placement), ResultMeta)


def _wrap(template: Any, result: Any, tensors: Sequence[Tensor], is_wide: bool) -> Any:
    kind = type(template)
    if kind is TensorSpec:
        if is_wide:
            return wrap_rounded(result, template)
        return wrap(template.empty().zero_() if result is None else template.conform(result), template)
    if kind is Operand:
        return tensors[template.position]
    if kind is tuple or kind is list:
        items = [None] * len(template) if result is None else result
        return kind([_wrap(spec, item, tensors, is_wide) for spec, item in zip(template, items)])
    return template

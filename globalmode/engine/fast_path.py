"""Serving a lone call of a torch function in one hop through Python.

The first call with a key goes through the router. Later ones skip it if that call only made views, or if
`locality` finds that it comes to the same function on pieces, as it does for the calls of a program.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode._torch import no_subclass_function, no_torch_function
from globalmode.arguments import Args, Kwargs, operands, substituted
from globalmode.comm import agreement, tracing, world
from globalmode.engine import locality, op_log, value_checks
from globalmode.engine.known_calls import KnownCall
from globalmode.engine.op_log import LoggedOp
from globalmode.tensor import strides
from globalmode.tensor.cache_keys import Call
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import geometry_of, shares_storage, spec_of
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import everywhere
from globalmode.tensor.wrapping import wrap, wrap_alias

Shortcut = Callable[[Args, Args, Kwargs], Any]
"""Takes a call's positional arguments, and then all of them with pieces in place of global tensors."""


def describe(call: Call, digest: int | None) -> KnownCall:
    """Whether the fast path takes a call follows from the call alone, and not from what a rank has cached."""
    traits = call.traits
    is_for_fast_path = (traits.is_piecewise or traits.is_chain) and not call.is_transformed
    return KnownCall(digest, is_for_fast_path, minds_grad=call.has_grad or traits.is_chain)


def run_op_by_op(known: KnownCall, func: Any, call: Call, args: Args, kwargs: Kwargs) -> Any:
    """Make the call through the router. The first time, find a shortcut if there is one."""
    with no_subclass_function():
        if known.is_tried:
            return func(*args, **kwargs)
        with op_log.recording() as log:
            result = func(*args, **kwargs)
    known.is_tried = True
    # A second tensor could give a chain's result another shape each time, as a mask does.
    is_alone = len(call.tensors) == 1 or call.traits.second_is_pattern
    if call.is_pinned_down and (call.traits.is_piecewise or is_alone):
        with no_torch_function():
            made = locality.Made(func, call.traits, tuple(args), dict(kwargs), operands([result]), log)
            known.shortcut = _on_pieces(made, call.tensors, result) if log else _views(call, args, result)
    return result


def _views(call: Call, args: Args, result: Any) -> Shortcut | None:
    """Make the views directly, however many view ops led to them."""
    first = args[0] if args else None
    if not call.traits.is_chain or type(first) is not GlobalTensor:
        return None
    if result is first:
        return lambda args, pieces, named_pieces: args[0]
    results = result if type(result) is tuple else (result,)
    # Autograd has to know of a view if a later write to it may need a gradient.
    if call.has_grad or not all(type(r) is GlobalTensor and shares_storage(r, first) for r in results):
        return None
    geometries = list(map(geometry_of, results))
    if type(result) is tuple:
        return lambda args, pieces, named_pieces: tuple([wrap_alias(args[0], each) for each in geometries])
    return lambda args, pieces, named_pieces: wrap_alias(args[0], geometries[0])


def _is_data(tensor: Tensor, tensors: Sequence[Tensor], log: Sequence[LoggedOp]) -> bool:
    """Whether the tensor is surely data. torch may also read one as a dimension, a size or another number.

    A key holds no tensor's values, so a call that does has to be decided anew each time.
    """
    has_integers = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    if tensor.numel() != 1 and not (has_integers and tensor.ndim == 1):
        return True
    is_operand = any(tensor is operand for entry in log for operand in operands(entry.args, entry.kwargs))
    return is_operand and sum(tensor is other for other in tensors) == 1


def _on_pieces(made: locality.Made, tensors: Sequence[Tensor], result: Any) -> Shortcut | None:
    decisions = [entry.decision for entry in made.log]
    if type(result) is not GlobalTensor or not all(d and d.is_local and not d.written for d in decisions):
        return None
    spec, local = spec_of(result), locality.on_pieces(made, is_dynamic=False)
    if local is None or not strides.is_dense(spec.shape, spec.stride) or spec.has_bits:
        return None
    if local.func is made.func and local.kwargs.keys() != made.kwargs.keys():
        return None
    if not all(_is_data(tensor, tensors, made.log) for tensor in tensors):
        return None
    if any(isinstance(tensor, GlobalTensor) and shares_storage(result, tensor) for tensor in tensors):
        return None
    is_idle = world.rank() not in spec.layout.placement or 0 in spec.piece_shape
    if not is_idle and any(decision.is_idle for decision in decisions):
        return None
    func, shape, stride = local.func, spec.piece_shape, spec.piece_stride
    slices = [
        (position, everywhere(target.layout.placement.type, target.layout.shape), target)
        for position, target in local.slices.items()
    ]
    works = [decision.work for decision in decisions if decision.work is not None]
    is_alone = all(decision.targets is None for decision in decisions)  # one rank may make such a call
    checks_values = any(decision.checks_values and decision.targets is not None for decision in decisions)
    may_not_copy = made.traits.bare_name in locality.MAY_NOT_COPY

    def shortcut(args: Args, pieces: Args, named_pieces: Kwargs) -> Any:
        if works and tracing.listeners:
            for work in works:
                tracing.record_work(*work)
        if slices and not is_idle:
            held = operands(pieces, named_pieces)
            for position, source, target in slices:
                held[position] = reshard(held[position], source, target)
            pieces, named_pieces = substituted(pieces, named_pieces, held)
        try:
            if is_idle:
                piece = spec.empty()
            elif func is locality.reshape:
                piece = pieces[0].reshape(shape)
            else:
                piece = func(*pieces, **named_pieces)
        except Exception as error:
            if is_alone:
                raise
            agreement.raise_everywhere(error)
        if checks_values:
            value_checks.make()
        if may_not_copy:
            piece = locality.copied(piece, operands(pieces, named_pieces)[0])
        if piece.stride() != stride or piece.shape != shape:
            piece = spec.conform(piece)
        return wrap(piece, spec)

    return shortcut

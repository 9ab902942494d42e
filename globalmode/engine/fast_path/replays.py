"""Turning the record of one call into a short way to make the same call again."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.arguments import Args, Kwargs, operands, substituted
from globalmode.comm import agreement, tracing, world
from globalmode.engine import value_checks
from globalmode.engine.op_log import LoggedOp
from globalmode.engine.ops import by_rule
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import geometry_of, is_direct, shares_storage, spec_of
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.wrapping import wrap, wrap_alias, wrap_view

Replay = Callable[[Args, Kwargs, Args, Kwargs], Any]
"""Takes a call's arguments, and then the same with pieces in place of global tensors."""


def _is_local(log: Sequence[LoggedOp]) -> bool:
    decisions = [entry.decision for entry in log]
    return all(
        decision is not None and decision.is_free and not decision.written and not decision.half_terms
        for decision in decisions
    )


def _is_data(tensor: Tensor, tensors: Sequence[Tensor], log: Sequence[LoggedOp]) -> bool:
    """Whether the tensor is surely data. torch may also read one as a dimension, a size or another number.

    A key holds no tensor's values, so a call that does has to be decided anew each time.
    """
    has_integers = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    if tensor.numel() != 1 and not (has_integers and tensor.ndim == 1):
        return True
    is_operand = any(tensor is operand for entry in log for operand in operands(entry.args, entry.kwargs))
    return is_operand and sum(tensor is other for other in tensors) == 1


def on_pieces(func: Any, tensors: Sequence[Tensor], log: Sequence[LoggedOp], result: Any) -> Replay | None:
    """Call the function itself on pieces, if the router did no more than that."""
    if not log or not _is_local(log) or type(result) is not GlobalTensor or not is_direct(result):
        return None
    if not all(_is_data(tensor, tensors, log) for tensor in tensors):
        return None
    spec = spec_of(result)
    spread = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    if any(shares_storage(result, tensor) for tensor in spread) or not strides.is_dense(
        spec.shape, spec.stride
    ):
        return None
    if any(tensor.global_layout.is_partial for tensor in (*spread, result)):
        return None
    reshards: dict[int, tuple[Sharding, Sharding]] = {}
    for entry in log:
        decision = entry.decision
        if decision.reports_to is not None or (
            decision.strategy is not None
            and decision.strategy.rule.resize
            and any(set(tensor.global_layout.cuts) - {0} for tensor in spread)
        ):
            return None
        for operand, source, target in zip(
            operands(entry.args, entry.kwargs), decision.sources, decision.targets or ()
        ):
            if target is not None:
                positions = [position for position, tensor in enumerate(tensors) if tensor is operand]
                if len(positions) != 1:
                    return None
                reshards[positions[0]] = source, target
    works = [entry.decision.work for entry in log if entry.decision.work is not None]
    is_idle = world.rank() not in spec.layout.placement or 0 in spec.piece_shape
    if not is_idle and any(entry.decision.is_idle for entry in log):
        return None
    shape, stride = spec.piece_shape, spec.piece_stride
    is_alone = all(entry.decision.targets is None for entry in log)  # one rank may make such a call by itself
    checks_values = any(entry.decision.checks_values and entry.decision.targets is not None for entry in log)

    def replay(args: Args, kwargs: Kwargs, pieces: Args, named_pieces: Kwargs) -> Any:
        if works and tracing.listeners:
            for work in works:
                tracing.record_work(*work)
        if reshards and not is_idle:
            held = operands(pieces, named_pieces)
            for position, (source, target) in reshards.items():
                held[position] = reshard(held[position], source, target)
            pieces, named_pieces = substituted(pieces, named_pieces, held)
        try:
            piece = spec.empty() if is_idle else func(*pieces, **named_pieces)
        except Exception as error:
            if is_alone:
                raise
            agreement.raise_everywhere(error)
        if checks_values:
            value_checks.make()
        if piece.stride() != stride or piece.shape != shape:
            piece = spec.conform(piece)
        return wrap(piece, spec)

    return replay


def as_chain(first: Any, log: Sequence[LoggedOp], result: Any, may_view: bool) -> Replay | None:
    """Repeat a run of one-operand ops. Views are made directly, however many view ops led to them."""
    if type(first) is not GlobalTensor or not _is_local(log):
        return None
    if result is first:
        return _same_tensor
    last, chain = first, []
    for entry in log:
        found = operands(entry.args, entry.kwargs)
        if len(found) != 1 or found[0] is not entry.args[0] or type(entry.result) is not GlobalTensor:
            return None
        source = cast(GlobalTensor, found[0])
        if not shares_storage(source, last):
            return None
        chain.append(
            (
                None if source is last else geometry_of(source),
                entry.op,
                entry.args[1:],
                entry.kwargs,
                entry.decision,
            )
        )
        last = entry.result
    results = result if type(result) is tuple else (result,)
    if not all(type(r) is GlobalTensor and shares_storage(r, last) for r in results):
        return None
    if not chain and not may_view:
        return None
    geometries = [None if r is last else geometry_of(r) for r in results]
    is_tuple, geometry = type(result) is tuple, geometries[0] if geometries else None

    if not chain and not is_tuple and geometry is not None:
        return lambda args, kwargs, pieces, named_pieces: wrap_alias(args[0], geometry)

    def replay(args: Args, kwargs: Kwargs, pieces: Args, named_pieces: Kwargs) -> Any:
        tensor = args[0]
        for seen_through, op, rest, options, decision in chain:
            if seen_through is not None:
                tensor = wrap_view(tensor, seen_through)
            with _torch.no_torch_function():
                tensor = by_rule.run(decision, op, (tensor, *rest), options, (tensor,))
        views = [tensor if geometry is None else wrap_alias(tensor, geometry) for geometry in geometries]
        return tuple(views) if is_tuple else views[0]

    return replay


def _same_tensor(args: Args, kwargs: Kwargs, pieces: Args, named_pieces: Kwargs) -> Any:
    return args[0]

"""Turning the record of one call into a short way to make the same call again."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from globalmode import _torch
from globalmode.comm import tracing, world
from globalmode.dispatch.arguments import Args, Kwargs, operands, substituted
from globalmode.dispatch.tape import Entry
from globalmode.tensor import strides
from globalmode.tensor.base import GlobalTensor, wrap, wrap_view
from globalmode.tensor.part import Part
from globalmode.tensor.sharding import Sharding, move

Replay = Callable[[Args, Kwargs, Args, Kwargs], Any]
"""Takes a call's arguments, and then the same with pieces in place of global tensors."""


def _is_local(tape: Sequence[Entry]) -> bool:
    return all(entry.step is not None and entry.step.is_free and not entry.step.written for entry in tape)


def _shares_memory(one: Part, other: Part) -> bool:
    return one is other or (one.store is not None and one.store is other.store)


def on_pieces(func: Any, tensors: Sequence[Tensor], tape: Sequence[Entry], result: Any) -> Replay | None:
    """Call the function itself on pieces, if the router did no more than that."""
    if not tape or not _is_local(tape) or type(result) is not GlobalTensor or not result._part.is_direct:
        return None
    form = result._part.form
    parts = [tensor._part for tensor in tensors if isinstance(tensor, GlobalTensor)]
    if any(_shares_memory(result._part, part) for part in parts) or not strides.is_dense(
        form.shape, form.stride
    ):
        return None
    if any(part.form.layout.is_partial for part in (*parts, result._part)):
        return None
    cuts: dict[int, tuple[Sharding, Sharding]] = {}
    for entry in tape:
        step = entry.step
        if (
            step.choice is not None
            and step.choice.rule.resize
            and any(set(p.form.layout.cuts) - {0} for p in parts)
        ):
            return None
        for operand, source, target in zip(
            operands(entry.args, entry.kwargs), step.sources, step.targets or ()
        ):
            if target is not None:
                positions = [position for position, tensor in enumerate(tensors) if tensor is operand]
                if len(positions) != 1:
                    return None
                cuts[positions[0]] = source, target
    works = [entry.step.work for entry in tape if entry.step.work is not None]
    is_idle = world.rank() not in form.layout.placement or 0 in form.piece_shape
    if not is_idle and any(entry.step.is_idle for entry in tape):
        return None
    shape, stride = form.piece_shape, form.piece_stride

    def replay(args: Args, kwargs: Kwargs, pieces: Args, named_pieces: Kwargs) -> Any:
        if works and tracing.listeners:
            for work in works:
                tracing.record_work(*work)
        if is_idle:
            return wrap(form.empty(), form)
        if cuts:
            held = operands(pieces, named_pieces)
            for position, (source, target) in cuts.items():
                held[position] = move(held[position], source, target)
            pieces, named_pieces = substituted(pieces, named_pieces, held)
        piece = func(*pieces, **named_pieces)
        if piece.stride() != stride or piece.shape != shape:
            piece = form.conform(piece)
        return wrap(piece, form)

    return replay


def as_chain(first: Any, tape: Sequence[Entry], result: Any, may_view: bool) -> Replay | None:
    """Repeat a run of one-operand ops. Views are made directly, however many view ops led to them."""
    if type(first) is not GlobalTensor or not _is_local(tape):
        return None
    if result is first:
        return _same_tensor
    part, links = first._part, []
    for entry in tape:
        found = operands(entry.args, entry.kwargs)
        if len(found) != 1 or found[0] is not entry.args[0] or type(entry.result) is not GlobalTensor:
            return None
        source = cast(GlobalTensor, found[0])._part
        if not _shares_memory(source, part):
            return None
        links.append(
            (
                None if source is part else source.own_window(),
                entry.op,
                entry.args[1:],
                entry.kwargs,
                entry.step,
            )
        )
        part = entry.result._part
    results = result if type(result) is tuple else (result,)
    if not all(type(r) is GlobalTensor and _shares_memory(r._part, part) for r in results):
        return None
    if not links and not may_view:
        return None
    windows = [None if r._part is part else r._part.own_window() for r in results]
    is_tuple, window = type(result) is tuple, windows[0] if windows else None

    if not links and not is_tuple and window is not None:
        return lambda args, kwargs, pieces, named_pieces: wrap_view(args[0]._part, window)

    def replay(args: Args, kwargs: Kwargs, pieces: Args, named_pieces: Kwargs) -> Any:
        tensor = args[0]
        for seen_through, op, rest, options, step in links:
            if seen_through is not None:
                tensor = wrap_view(tensor._part, seen_through)
            with _torch.no_torch_function():
                tensor = step.run(op, (tensor, *rest), options, (tensor,))
        views = [tensor if window is None else wrap_view(tensor._part, window) for window in windows]
        return tuple(views) if is_tuple else views[0]

    return replay


def _same_tensor(args: Args, kwargs: Kwargs, pieces: Args, named_pieces: Kwargs) -> Any:
    return args[0]

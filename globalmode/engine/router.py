"""Sending each aten op to the code for its kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, name_of, operands, substituted
from globalmode.comm import tracing
from globalmode.engine import op_log, placements, sharded_weights
from globalmode.engine.decompositions import DECOMPOSITIONS
from globalmode.engine.ops import concat, draws, factories, optimizers, search, views
from globalmode.engine.ops.by_rule import compute
from globalmode.engine.ops.fallback import pack_sequence, run_whole
from globalmode.engine.propagation.decisions import decide
from globalmode.function_traits import FUSED_STEPS, UNSCALE
from globalmode.rules.table import has_rule
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.pieces import whole_of
from globalmode.tensor.wrapping import rebind

Handler = Callable[[Op, Args, Kwargs], Any]

HANDLERS: dict[int, tuple[Handler, Op]] = {}
"""By the op's id, since hashing an op runs Python. Holding the op keeps its id from being reused."""


def route(op: Op, args: Args, kwargs: Kwargs) -> Any:
    handler, _ = HANDLERS.get(id(op)) or HANDLERS.setdefault(id(op), (_handler_for(op), op))
    try:
        return handler(op, args, kwargs)
    except sharded_weights.NeedsWhole as needed:
        prepare: Callable[..., Any] = partial(sharded_weights.with_whole, needed.weights)
    except placements.Apart:
        op_log.mark(op)
        prepare = partial(placements.together, op)
    return route(op, *prepare(args, kwargs))


def _global(args: Args, kwargs: Kwargs) -> list[GlobalTensor]:
    return [tensor for tensor in operands(args, kwargs) if isinstance(tensor, GlobalTensor)]


def _read(op: Op, args: Args, kwargs: Kwargs) -> Any:
    op_log.mark(op)
    new_args, new_kwargs = substituted(args, kwargs, map(whole_of, operands(args, kwargs)))
    return op(*new_args, **new_kwargs)


def _left_aligned(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`nn.TransformerEncoder` asks this about its mask. Of its input, only the shape matters."""
    return _read(op, (torch.empty((), device=args[0].device).expand(args[0].shape), args[1]), kwargs)


_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"], views.view),
    **dict.fromkeys(["resize_", "resize_as_", "set_"], views.resize_or_set),
    **dict.fromkeys(factories.FILLS, factories.like),
    **dict.fromkeys(["is_pinned", "_pin_memory", "record_stream"], factories.on_piece),
    **dict.fromkeys(
        ["_local_scalar_dense", "equal", "allclose", "_assert_async", "_linalg_check_errors"], _read
    ),
    "_nested_tensor_from_mask_left_aligned": _left_aligned,
    "_has_same_storage_numel": views.has_same_storage_size,
    "_new_zeros_with_same_feature_meta": views.zeros_for_tangent,
    "set_data": views.set_data,
    "_to_copy": factories.to_copy,
    "eq": search.equal_to,
    **dict.fromkeys(FUSED_STEPS, optimizers.fused_step),
    UNSCALE: optimizers.unscale,
    "cat": concat.cat,
    "repeat": concat.repeat,
    "_pack_padded_sequence": pack_sequence,
}


def _handler_for(op: Op) -> Handler:
    name = name_of(op)
    has_out = any(argument.is_out for argument in _torch.schema(op).arguments)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if name in _BY_NAME and not has_out and not (name == "set_" and _torch.implicit_kernel(op)):
        return _BY_NAME[name]
    kernel = _torch.implicit_kernel(op)
    if kernel is not None and not _torch.has_own_kernel(op):
        return _calling(kernel)
    if has_rule(op) or op in DECOMPOSITIONS:
        return _unless_random if is_random else compute
    if op.is_view:
        return views.view
    if torch.Tag.inplace_view in op.tags:
        return views.view_in_place
    if is_random:
        return draws.draw
    if has_out and (functional := _functional_overload(op)) is not None:
        return _into_out(functional)
    if name.startswith("_foreach_") or torch.Tag.view_copy in op.tags or name == "is_same_size":
        kernel = _torch.explicit_kernel(op)
    return compute if kernel is None else _calling(kernel)


def _calling(kernel: Callable[..., Any]) -> Handler:
    """A kernel that is written in terms of other ops, which come back here."""
    return lambda op, args, kwargs: kernel(*args, **kwargs)


def _unless_random(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Attention and recurrent ops have a rule only without dropout."""
    decision, _ = decide(op, args, kwargs)
    if not decision.has_dropout and (
        decision.strategy is not None or decision.work or decision.may_decompose
    ):
        return compute(op, args, kwargs)
    if decision.work is not None:
        tracing.record_work(*decision.work)
    return draws.draw(op, args, kwargs)


def _functional_overload(op: Op) -> "Op | None":
    def inputs(overload: Op) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in _torch.schema(overload).arguments if not a.is_out]

    for other in _torch.overloads(op.overloadpacket):
        if not _torch.schema(other).is_mutable and inputs(other) == inputs(op):
            return other
    return None


def _into_out(functional: Op) -> Handler:
    def handler(op: Op, args: Args, kwargs: Kwargs) -> Any:
        op_log.mark(op)
        names = [argument.name for argument in _torch.schema(op).arguments if argument.is_out]
        outs = [kwargs[name] for name in names]
        rest = {name: value for name, value in kwargs.items() if name not in names}
        if not _global(args, rest) or not all(isinstance(out, GlobalTensor) for out in outs):
            return run_whole(op, args, kwargs)
        results = operands([functional(*args, **rest)])
        # The dtype of an out= can change how an op computes, or be an error.
        if [(r.dtype, r.device) for r in results] != [(out.dtype, out.device) for out in outs]:
            return run_whole(op, args, kwargs)
        for out, result in zip(outs, results):
            if out.shape != result.shape and not out.numel() and isinstance(result, GlobalTensor):
                rebind(out, result)
            else:
                out.resize_(result.shape).copy_(result)
        return outs[0] if len(outs) == 1 else tuple(outs)

    return handler

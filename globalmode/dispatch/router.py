"""`__torch_dispatch__`: sending each aten op to the code for its kind."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from globalmode import _torch
from globalmode._torch import Op
from globalmode.dispatch import decompositions as decompositions
from globalmode.dispatch import draws, factories, gradients, joins, sequences, tape, views
from globalmode.dispatch.arguments import Args, Kwargs, name_of, operands, substituted
from globalmode.dispatch.steps import DECOMPOSITIONS, compute, decide
from globalmode.dispatch.whole import run_whole
from globalmode.errors import LayoutError
from globalmode.rules.table import has_rule
from globalmode.tensor.base import GlobalTensor, rebind

Handler = Callable[[Op, Args, Kwargs], Any]

_handlers: dict[Op, Handler] = {}
_STORING = frozenset(map(id, gradients.STORING_OPS))  # hashing an op runs Python


def torch_dispatch(cls: type, op: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    _torch.heed_bits()
    with _torch.no_torch_function():
        if id(op) in _STORING and _torch.in_backward():
            leaf = gradients.leaf_being_served(sys._getframe().f_back)
            if leaf is not None and (result := gradients.store(op, args, leaf)) is not NotImplemented:
                return result
        handler = _handlers.get(op) or _handlers.setdefault(op, _handler_for(op))
        try:
            return handler(op, args, kwargs or {})
        except LayoutError:
            if not _torch.in_backward() or len({t.placement.flat for t in _global(args, kwargs or {})}) < 2:
                raise
        # A tensor that was used on two placements gets a gradient from each.
        first = _global(args, kwargs or {})[0].placement
        met = [
            t._part.whole() if isinstance(t, GlobalTensor) and t.placement != first else t
            for t in operands(args, kwargs)
        ]
        return handler(op, *substituted(args, kwargs or {}, met))


def _global(args: Args, kwargs: Kwargs) -> list[GlobalTensor]:
    return [tensor for tensor in operands(args, kwargs) if isinstance(tensor, GlobalTensor)]


def _read(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tape.mark(op)
    new_args, new_kwargs = substituted(
        args, kwargs, [t._part.whole() if isinstance(t, GlobalTensor) else t for t in operands(args, kwargs)]
    )
    return op(*new_args, **new_kwargs)


def _left_aligned(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`nn.TransformerEncoder` asks this about its mask. Of its input, only the shape matters."""
    return _read(op, (torch.empty((), device=args[0].device).expand(args[0].shape), args[1]), kwargs)


_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"], views.view),
    **dict.fromkeys(["resize_", "resize_as_", "set_"], views.reseat),
    **dict.fromkeys(factories.FILLS, factories.like),
    **dict.fromkeys(["is_pinned", "_pin_memory", "record_stream"], factories.on_piece),
    **dict.fromkeys(
        ["_local_scalar_dense", "equal", "allclose", "_assert_async", "_linalg_check_errors"], _read
    ),
    "_nested_tensor_from_mask_left_aligned": _left_aligned,
    "_to_copy": factories.to_copy,
    "cat": joins.cat,
    "repeat": joins.repeat,
    "_pack_padded_sequence": sequences.pack,
}


def _handler_for(op: Op) -> Handler:
    name = name_of(op)
    has_out = any(argument.is_out for argument in _torch.schema(op).arguments)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if name in _BY_NAME and not has_out and not (name.startswith("set_") and _torch.implicit_kernel(op)):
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
    if has_out and (functional := _functional_form(op)) is not None:
        return _into_out(functional)
    if name.startswith("_foreach_") or torch.Tag.view_copy in op.tags or name == "is_same_size":
        kernel = _torch.explicit_kernel(op)
    return compute if kernel is None else _calling(kernel)


def _calling(kernel: Callable[..., Any]) -> Handler:
    """A kernel that is written in terms of other ops, which come back here."""
    return lambda op, args, kwargs: kernel(*args, **kwargs)


def _unless_random(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Attention and recurrent ops have a rule only without dropout."""
    step, _ = decide(op, args, kwargs)
    is_served = step.choice is not None or step.work or step.may_decompose
    return compute(op, args, kwargs) if is_served else draws.draw(op, args, kwargs)


def _functional_form(op: Op) -> "Op | None":
    def inputs(overload: Op) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in _torch.schema(overload).arguments if not a.is_out]

    for other in _torch.overloads(op.overloadpacket):
        if not _torch.schema(other).is_mutable and inputs(other) == inputs(op):
            return other
    return None


def _into_out(functional: Op) -> Handler:
    def handler(op: Op, args: Args, kwargs: Kwargs) -> Any:
        tape.mark(op)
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

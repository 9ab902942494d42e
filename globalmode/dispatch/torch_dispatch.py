"""`__torch_dispatch__`: every aten op on a global tensor, after autocast and autograd."""

from typing import Any

from globalmode import _torch
from globalmode._torch import Op, frames
from globalmode.arguments import Args, Kwargs, name_of, operands, substituted, written
from globalmode.dispatch import gradients
from globalmode.dispatch.redistribute import gathered
from globalmode.engine.commands import run_op
from globalmode.errors import GlobalModeError
from globalmode.tensor.global_tensor import GlobalTensor

_STORING = frozenset(map(id, gradients.STORING_OPS))  # hashing an op runs Python


def torch_dispatch(cls: type, op: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    _torch.heed_bits()
    kwargs = kwargs or {}
    if id(op) in _STORING and _torch.in_backward() and (leaf := frames.accumulating_leaf()) is not None:
        with _torch.no_torch_function():
            result = gradients.accumulate(op, args, leaf)
        if result is not NotImplemented:
            return result
    if _torch.count_dispatch_modes() and any(map(_is_fx_constant, operands(args, kwargs))):
        with _torch.no_torch_function():
            return _with_constants(op, args, kwargs)
    return run_op(op, args, kwargs)


def _is_fx_constant(tensor: Any) -> bool:
    return isinstance(tensor, GlobalTensor) and _torch.is_fx_constant(tensor)


def _with_constants(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`make_fx` would record this rank's ops on pieces. It gets whole values, as `func.linearize` needs."""
    tensors = operands(args, kwargs)
    is_constant = list(map(_is_fx_constant, tensors))
    if any(is_constant[position] for position in written(op, args, kwargs)):
        raise GlobalModeError(
            f"make_fx cannot record {name_of(op)}() into a global tensor that is no input of the traced "
            "function. Pass the tensor as an argument, or use gm.gather() of it."
        )
    with _torch.untraced():
        wholes = [gathered(t.detach()) if flag else t for t, flag in zip(tensors, is_constant)]  # type: ignore[arg-type]
    new_args, new_kwargs = substituted(args, kwargs, wholes)
    return op(*new_args, **new_kwargs)

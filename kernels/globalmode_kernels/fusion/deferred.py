"""An op that has been called but not yet computed, in case a kernel can do it together with the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import globalmode as gm


class Op(NamedTuple):
    """`stock` takes the arguments' values. `fused` takes the frame and the arguments, and may give None."""

    stock: Callable[..., Any]
    fused: Callable[..., Any] | None = None


class Deferred:
    """Once it is computed, `op` is None and `result` has the tensor."""

    __slots__ = ("args", "op", "result")
    op: Op | None
    args: tuple[Any, ...]
    result: torch.Tensor


Frame = dict[Deferred, bool]
"""The ops of one call of a function that must be computed before any code could write to their inputs.

One that is marked True may wait through calls, since no other code has its inputs.
"""


class StrideKeepingFrame(Frame):
    """The frame of unknown code, in which a kernel serves only if its result has the strides of the ops'.

    Strides decide whether a later `view` works, and where dropout's draws land.
    """


OPERANDS = frozenset([torch.Tensor, torch.nn.Parameter, gm.GlobalTensor, Deferred])
"""Ops on anything else, such as numbers, a tracer's proxies or other tensor subclasses, are not deferred."""


def defer(frame: Frame, op: Op, *args: Any) -> Deferred:
    for arg in args:
        if type(arg) is Deferred:
            frame.pop(arg, None)  # the new op answers for it now
    result = Deferred()
    result.op, result.args, frame[result] = op, args, False
    return result


def defer_pair(frame: Frame, op: Op, a: Any, b: Any) -> Deferred:
    """`defer` in half the time, for the usual number of arguments."""
    if type(a) is Deferred:
        frame.pop(a, None)
    if type(b) is Deferred:
        frame.pop(b, None)
    result = Deferred()
    result.op, result.args, frame[result] = op, (a, b), False
    return result


def value(frame: Frame, x: Any) -> Any:
    if type(x) is not Deferred:
        return x
    if (op := x.op) is not None:
        frame.pop(x, None)
        result = None if op.fused is None else op.fused(frame, *x.args)
        x.result = op.stock(*[value(frame, arg) for arg in x.args]) if result is None else result
        x.op, x.args = None, ()
    return x.result


def resolve(frame: Frame, x: Deferred, result: torch.Tensor) -> None:
    frame.pop(x, None)
    x.op, x.args, x.result = None, (), result


def args_of(x: Any, op: Op) -> Any:
    """The arguments of `x` if it is such an op and is still deferred, and else None."""
    return x.args if type(x) is Deferred and x.op is op else None

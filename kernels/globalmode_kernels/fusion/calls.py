"""What rewritten code calls. Each function defers its op if a kernel may want it, and else just does it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from globalmode._torch.fusion import CONVOLVE, are_calls_watched, parameter, weight_and_bias
from globalmode._torch.fusion import child as child
from globalmode_kernels.fusion import heads, matches, rewrite, stepping
from globalmode_kernels.fusion.deferred import (
    OPERANDS,
    Deferred,
    Frame,
    Op,
    args_of,
    defer,
    defer_pair,
    value,
)
from globalmode_kernels.fusion.deferred import StrideKeepingFrame as StrideKeepingFrame
from globalmode_kernels.fusion.layers import ATTENTION, is_quiet, is_torchs, kind_of
from globalmode_kernels.fusion.shortcuts import project, shortened
from globalmode_kernels.fusion.source import by_code, definition_of

MARK = "_fused_code"
"""The attribute of a fused module or pipeline."""
is_everywhere = False
"""Whether rewritten code also serves modules that have no mark."""
_DEFERRED_PAIRS = {pair for a in OPERANDS for b in (*OPERANDS, int, float) for pair in ((a, b), (b, a))}
_HALVES = (torch.float16, torch.bfloat16)
_PLAIN_LOOPS = frozenset([list, tuple, range, nn.Sequential, nn.ModuleList])
Keywords = dict[str, Any]


def is_on(owner: Any) -> bool:
    """Compilers and tracers get the code as it was written, and so do hooks on all modules."""
    if is_compiling():
        return False
    if not is_everywhere and MARK not in getattr(owner, "__dict__", ()):
        return False
    return not are_calls_watched()


def settle(frame: Frame, callee: Any = None) -> None:
    """Compute every op whose inputs the code that comes next, a call or a statement, could write to."""
    if frame:
        heads.prepare_together(frame, is_head_major=callee is ATTENTION)
        for op, outlasts_calls in tuple(frame.items()):
            if callee is None or not outlasts_calls:
                value(frame, op)


def before(frame: Frame, callee: Any, may_write: bool = False) -> Any:
    """What to call in place of `callee`, which is not deferred."""
    if frame and (may_write or not is_quiet(callee)):
        settle(frame, callee)
    return shortened(callee)


def iterated(frame: Frame, items: Iterable[Any]) -> Iterable[Any]:
    def settling() -> Iterator[Any]:  # an iterator may run any code
        settle(frame)
        for item in items:
            yield item
            settle(frame)

    return items if type(items) in _PLAIN_LOOPS else settling()


def variables(frame: Frame, found: dict[str, Any]) -> dict[str, Any]:
    """For `locals()`, from which a pipeline takes what its callback asks for."""
    return {name: value(frame, x) for name, x in found.items() if x is not frame}


def _operator(op: Op) -> Callable[[Frame, Any, Any], Any]:
    def apply(frame: Frame, a: Any, b: Any) -> Any:
        if (type(a), type(b)) in _DEFERRED_PAIRS:
            return defer_pair(frame, op, a, b)
        return op.stock(value(frame, a), value(frame, b))

    return apply


add, subtract = _operator(matches.ADD), _operator(matches.SUBTRACT)
multiply, divide = _operator(matches.MULTIPLY), _operator(matches.DIVIDE)


def call_on(frame: Frame, callee: Any, x: Any) -> Any:
    """`call` with one argument, as layers have."""
    if type(callee) is MethodType:
        if twin := _twin(callee.__func__, 2):
            return twin(frame, callee.__self__, x)
    elif (kind := kind_of(callee)) in _LAYERS and type(x) in OPERANDS:
        if (result := _LAYERS[kind](frame, callee, x)) is not None:
            return result
    elif twin := _twin(callee, 1):
        return twin(frame, x)
    return before(frame, callee)(value(frame, x))


def call(frame: Frame, callee: Any, /, *args: Any, **keywords: Any) -> Any:
    function, bound = (callee.__func__, (callee.__self__,)) if type(callee) is MethodType else (callee, ())
    if (kind := kind_of(callee)) in _WITH_OPTIONS and type(args[0]) in OPERANDS:
        if (result := _WITH_OPTIONS[kind](frame, callee, args, keywords)) is not None:
            return result
    elif not keywords and (twin := _twin(function, len(bound) + len(args))):
        return twin(frame, *bound, *args)
    return _stock(frame, callee, args, keywords)


def _stock(frame: Frame, callee: Any, args: Iterable[Any], keywords: Keywords) -> Any:
    callee = before(frame, callee, "out" in keywords or "inplace" in keywords)
    return callee(*[value(frame, arg) for arg in args], **keywords)


def _twin(function: Any, count: int) -> Callable[..., Any] | None:
    """For a function that is one expression, a version that passes deferred ops through."""
    twin = _deferring_version(function) if type(function) is FunctionType else None
    if twin is None or twin.__globals__ is not function.__globals__:
        return None
    return twin if function.__code__.co_argcount == count else None


@by_code
def _deferring_version(function: FunctionType) -> FunctionType | None:
    definition = None if is_torchs(function) else definition_of(function.__code__)
    if definition is None or (expression := rewrite.returned(definition)) is None:
        return None
    reach_from(function)
    return FunctionType(rewrite.deferring(definition, expression), function.__globals__)


def reach_from(function: FunctionType) -> None:
    """Let rewritten code in the function's module find this one."""
    function.__globals__[rewrite.RUNTIME] = sys.modules[__name__]


def _linear(frame: Frame, layer: nn.Linear, x: Any) -> Any:
    y = project(layer, value(frame, x))
    return defer({}, matches.FRESH, y) if type(y) in OPERANDS else y


def _conv(frame: Frame, layer: nn.Module, x: Any) -> Any:
    x, (weight, bias) = value(frame, x), weight_and_bias(layer)
    if type(weight) not in OPERANDS or type(bias) not in OPERANDS or x.ndim != weight.ndim:
        return None
    return defer_pair(frame, matches.BIAS, getattr(layer, CONVOLVE)(x, weight, None), bias)


def _silu(frame: Frame, callee: Any, x: Any) -> Any:
    return defer(frame, matches.SILU, x) if type(x) is Deferred and x.op is matches.GROUP_NORM else None


def _gelu(frame: Frame, callee: Any, x: Any, approximate: str = "none") -> Any:
    approximate = callee.approximate if type(callee) is nn.GELU else approximate
    if type(x) is Deferred and x.op is matches.FRESH and not x.args[0].requires_grad:
        result = defer_pair(frame, matches.GELU, x.args[0], approximate)
        frame[result] = True  # No other code has its input, so it can wait through a call, as of attention.
        return result
    return defer_pair(frame, matches.GELU, x, approximate)


def _gelu_with_options(frame: Frame, callee: Any, args: tuple[Any, ...], keywords: Keywords) -> Any:
    is_known = type(callee) is not nn.GELU and len(args) == 1 and keywords.keys() == {"approximate"}
    return _gelu(frame, callee, args[0], keywords["approximate"]) if is_known else None


def _rms_norm(frame: Frame, layer: nn.Module, x: Any) -> Any:
    x, weight = value(frame, x), parameter(layer, "weight")
    if weight is None or weight.dtype != x.dtype or layer.eps is None:
        return None
    if type(layer) is not nn.RMSNorm and parameter(layer, "bias") is not None:
        return None
    return None if matches.autocast_may_widen(x) else defer_pair(frame, heads.RMS_NORM, layer, x)


def _rotary(frame: Frame, function: Any, args: tuple[Any, ...], keywords: Keywords) -> Any:
    if len(args) != 2 or not keywords.keys() <= {"sequence_dim"}:
        return None
    tables = args[1]
    if (
        type(tables) not in (tuple, list)
        or len(tables) != 2
        or any(getattr(t, "ndim", 0) != 2 for t in tables)
    ):
        return None
    return defer(frame, heads.ROTARY, function, args[0], *tables, False, keywords.get("sequence_dim", 2))


def _rotary_per_pair(frame: Frame, function: Any, args: tuple[Any, ...], keywords: Keywords) -> Any:
    if len(args) != 3 or keywords or any(getattr(table, "ndim", 0) != 4 for table in args[1:]):
        return None
    return defer(frame, heads.ROTARY, function, *args, True, 1)


_LAYERS: dict[str | None, Callable[[Frame, Any, Any], Any]] = {
    "linear": _linear,
    "conv": _conv,
    "silu": _silu,
    "gelu": _gelu,
    "rms_norm": _rms_norm,
    "group_norm": lambda frame, layer, x: defer_pair(frame, matches.GROUP_NORM, layer, x),
    "layer_norm": lambda frame, layer, x: defer_pair(frame, matches.LAYER_NORM, layer, x),
}
_WITH_OPTIONS: dict[str | None, Callable[..., Any]] = {
    "gelu": _gelu_with_options,
    "rotary": _rotary,
    "rotary_per_pair": _rotary_per_pair,
}


def method(frame: Frame, x: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
    if type(x) in OPERANDS and not keywords:
        if name == "float" and not args and (x := value(frame, x)).dtype in _HALVES:
            return defer(frame, matches.WIDEN, x)
        if name == "unflatten" and len(args) == 2 and args_of(x, heads.RMS_NORM) is not None:
            return defer(frame, heads.UNFLATTEN, x, *args)
        if name in ("type_as", "to") and len(args) == 1:
            dtype = args[0].dtype if isinstance(args[0], Tensor) else args[0]
            x = matches.cast_to(frame, x, dtype) if type(dtype) is torch.dtype else x
    return before(frame, getattr(value(frame, x), name))(*args, **keywords)


def cat(frame: Frame, callee: Any, is_list: bool, a: Any, b: Any, /, *args: Any, **keywords: Any) -> Any:
    dims = [*args, *keywords.values()]
    is_known = (
        kind_of(callee) == "cat" and len(dims) == 1 and type(dims[0]) is int and keywords.keys() <= {"dim"}
    )
    if is_known and type(a) in OPERANDS and type(b) in OPERANDS:
        return defer(frame, matches.CAT, a, b, dims[0])
    pair = value(frame, a), value(frame, b)
    return _stock(frame, callee, (list(pair) if is_list else pair, *args), keywords)


def halves(frame: Frame, x: Any, dim: int) -> Any:
    """For `a, b = x.chunk(2, dim)`."""
    if type(x) in OPERANDS and (shape := x.shape) and shape[-1] > 1 and (dim == -1 or dim == len(shape) - 1):
        return defer_pair(frame, matches.HALF, x, 0), defer_pair(frame, matches.HALF, x, 1)
    return before(frame, x.chunk)(2, dim=dim)


def step(
    frame: Frame, scheduler: Any, is_by_name: bool, prediction: Any, /, *args: Any, **keywords: Any
) -> Any:
    """For `scheduler.step(...)[0]` or, `is_by_name`, `scheduler.step(...).prev_sample`."""
    if len(args) == 2 and (not is_by_name or keywords.get("return_dict", True)):
        result = stepping.next_sample(frame, scheduler, prediction, args[0], args[1], keywords)
        if result is not None:
            return result
    output = _stock(frame, scheduler.step, (prediction, *args), keywords)
    return output.prev_sample if is_by_name else output[0]

"""Working out the shapes, dtypes and strides that an op's results have in one process.

They must come from whole-tensor metadata alone: a rank with one row or none cannot tell the order of
dimensions in memory from its own piece, and ranks that guessed differently would go different ways.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, operands, overridden, replaced, substituted
from globalmode.engine.propagation.strategies import Strategy
from globalmode.tensor import strides
from globalmode.tensor.spec import TensorSpec, can_be_global

# Fake tensors cost milliseconds per op and seconds to import. Below these sizes the real kernel is cheaper.
_PROBE_ELEMENTS = 1 << 19
_PROBE_FLOPS = 50_000_000
_PROBE_ROWS = 2


@dataclass(frozen=True)
class ResultMeta:
    """A result as one process has it."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


class UnknownResults(Exception):
    """The results depend on values, or the op has no fake implementation, or the arguments are wrong."""


def infer(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[TensorSpec], strategy: Strategy | None) -> Any:
    """The op's result, with a `ResultMeta` in place of each tensor."""
    if torch.Tag.data_dependent_output in op.tags:
        raise UnknownResults
    if strategy is not None and op.namespace == "aten":
        try:
            return _probe(op, args, kwargs, specs, strategy)
        except Exception:  # too large, or zeros are not valid inputs; the fake kernel knows better
            pass
    try:
        with _torch.fake_tensors():
            fakes = [torch.empty_strided(s.shape, s.stride, dtype=s.dtype, device=s.device) for s in specs]
            new_args, new_kwargs = substituted(args, kwargs, fakes)
            result = op(*new_args, **new_kwargs)
    except Exception as error:
        raise UnknownResults from error
    return _described(result, strategy, {})


def _probe(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[TensorSpec], strategy: Strategy) -> Any:
    """Run the real kernel on two rows of zeros, which the rule says is valid, and scale the results up."""
    rule = strategy.rule
    sizes = {name: sum(cut.extents) for name, cut in strategy.cuts.items() if sum(cut.extents) > _PROBE_ROWS}
    shapes = [
        tuple(_PROBE_ROWS if name in sizes else size for name, size in zip(dims, spec.shape))
        for dims, spec in zip(rule.inputs, specs)
    ]
    probe_strides = [strides.resized(spec.shape, spec.stride, shape) for spec, shape in zip(specs, shapes)]
    tensors = operands(args, kwargs)
    is_usable = [
        type(t) in (Tensor, torch.nn.Parameter) and t.shape == shape for t, shape in zip(tensors, shapes)
    ]
    spans = [0 if usable else strides.span(*pair) for usable, *pair in zip(is_usable, shapes, probe_strides)]
    flops = rule.flops * _PROBE_ROWS ** len(sizes) // math.prod(sizes.values())
    if sum(spans) > _PROBE_ELEMENTS or flops > _PROBE_FLOPS or _torch.schema(op).is_mutable:
        raise UnknownResults
    probes = [
        tensor
        if usable
        else torch.zeros(span, dtype=spec.dtype, device=spec.device).as_strided(shape, stride)
        for tensor, usable, span, spec, shape, stride in zip(
            tensors, is_usable, spans, specs, shapes, probe_strides
        )
    ]
    new_args, new_kwargs = substituted(args, kwargs, probes)
    if rule.resize is not None and strategy.cuts:
        rows = {name: min(sum(cut.extents), _PROBE_ROWS) for name, cut in strategy.cuts.items()}
        new_args, new_kwargs = overridden(op, new_args, new_kwargs, rule.resize(rows))
    return _described(op(*new_args, **new_kwargs), strategy, sizes)


def _described(result: Any, strategy: Strategy | None, sizes: dict[str, int]) -> Any:
    tensors = operands([result])
    if not tensors or not all(map(can_be_global, tensors)):
        raise UnknownResults
    if strategy is not None and [t.ndim for t in tensors] != [len(dims) for dims in strategy.rule.outputs]:
        raise UnknownResults
    names = iter(strategy.rule.outputs if strategy is not None else [("",) * t.ndim for t in tensors])

    def describe(tensor: Tensor) -> ResultMeta:
        shape = tuple(sizes.get(name, size) for name, size in zip(next(names), tensor.shape))
        stride = strides.dense(shape, strides.resized(tensor.shape, tensor.stride(), shape))
        return ResultMeta(shape, stride, tensor.dtype, tensor.device.type)

    return replaced(result, describe)

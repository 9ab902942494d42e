"""Collect the aten calls that PyTorch's own op samples make, forward, in place and backward."""

import contextlib
import random
import warnings
from itertools import islice

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from globalmode.rules import has_rule
from tests.rules.simulate import Call

SAMPLES_PER_OP = 30
CALLS_PER_PATTERN = 3


class Recorder(TorchDispatchMode):
    """Keeps a few calls of each op for each pattern that its rule gives, with and without sizes below 2."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not has_rule(op):
            return op(*args, **kwargs)
        call = Call.of(op, *args, **kwargs)
        if any(x.layout != torch.strided or x.numel() > 100_000 for x in call.operands):
            return op(*args, **kwargs)
        call = call.on([x.detach().clone() for x in call.operands])
        result = op(*args, **kwargs)
        try:
            rule = call.rule()
        except Exception as error:
            raise AssertionError(f"the rule of {call} failed") from error
        if rule:
            ones = tuple(min(x.shape, default=1) > 1 for x in call.operands)
            kept = self.calls.setdefault((op, repr(rule), rule.linear, ones), {})
            if len(kept) < CALLS_PER_PATTERN:
                kept.setdefault(str(call), call)
        return result

    def found(self):
        return [call for kept in self.calls.values() for call in kept.values()]


def backward(results):
    results = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    results = [x for x in results if x.layout == torch.strided]
    if results:
        torch.autograd.backward(results, [torch.randn_like(x) for x in results])


def spread(samples, count):
    samples = list(islice(samples, 400))
    return random.Random(0).sample(samples, min(count, len(samples)))


def from_op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = Recorder()
    for info in op_db:
        supported = info.supported_dtypes("cpu")
        dtype = next((d for d in (torch.float64, torch.float32, torch.int64) if d in supported), None)
        if dtype is None or "empty" in info.name or "jiterator" in info.name:
            continue
        differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        with warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            # `sample_inputs` would read the call stack for every sample, which takes most of the time.
            for sample in spread(info.sample_inputs_func(info, "cpu", dtype, differentiable), SAMPLES_PER_OP):
                # What torch itself refuses, such as an in-place op that would grow its operand, is no sample.
                with recorder, contextlib.suppress(RuntimeError):
                    backward(info.op(sample.input, *sample.args, **sample.kwargs))
                if info.inplace_variant and isinstance(sample.input, torch.Tensor):
                    with torch.no_grad(), recorder, contextlib.suppress(RuntimeError, TypeError):
                        info.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
    return recorder.found()

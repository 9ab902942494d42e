"""What a torch function does that its name does not tell: writing, drawing, or reading values."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch, arguments
from globalmode._torch import Op
from globalmode.engine import value_checks
from globalmode.function_traits import words

_DROPPING = ("dropout_p", "dropout", "train", "training")
_COMMON = words("addmm mm bmm add mul cat _unsafe_view _to_copy")


@dataclass
class Seen:
    """Of the aten ops of one call."""

    written: list[Tensor] = field(default_factory=list)
    draws: bool = False
    checks_values: bool = False
    has_data_shape: bool = False
    custom: set[str] = field(default_factory=set)  # the namespaces of the ops that are not torch's own


class OpWatcher(_torch.DispatchMode):
    """Fills in `seen`. While that is None no call is being recorded, and an op is a reason to refuse."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.refuse = refuse
        self.seen: Seen | None = None
        self.seconds = 0.0  # in the ops themselves

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, seen = kwargs or {}, self.seen
        with _torch.no_torch_function():
            if seen is None:
                self.refuse(f"it runs {op} from C++ or TorchScript")
                return op(*args, **kwargs)
            kernel = _torch.implicit_kernel(op) if torch.is_inference_mode_enabled() else None
            if kernel is not None and not _torch.has_own_kernel(op):  # as autograd would have
                with self:
                    return kernel(*args, **kwargs)
            if not _is_ordinary(op):
                _look_closer(seen, op, args, kwargs)
            start = time.perf_counter()
            result = op(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result


@cache
def _is_ordinary(op: Op) -> bool:
    """A quick look that spares most ops a closer one."""
    is_common = arguments.name_of(op) in _COMMON and not _torch.schema(op).is_mutable
    return op.namespace == "aten" and (op.is_view or is_common)


def _look_closer(seen: Seen, op: Op, args: Any, kwargs: Any) -> None:
    tensors, tags = arguments.operands(args, kwargs), op.tags
    seen.written += [tensors[position] for position in arguments.written(op, args, kwargs)]
    seen.draws |= torch.Tag.nondeterministic_seeded in tags and _draws(op, args, kwargs)
    seen.custom |= {op.namespace} - {"aten"}
    seen.checks_values |= value_checks.is_needed(op, tensors)
    seen.has_data_shape |= torch.Tag.data_dependent_output in tags or (
        torch.Tag.dynamic_output_shape in tags and not _has_fixed_shape(op, tensors)
    )


def _draws(op: Op, args: Any, kwargs: Any) -> bool:
    """Attention, dropout and recurrent ops carry the random tag even when they drop nothing."""
    positional, named = arguments.with_defaults(op, args, kwargs)
    values = dict(zip((argument.name for argument in _torch.schema(op).arguments), positional)) | named
    return all(values[name] is None or values[name] for name in _DROPPING if name in values)


def _has_fixed_shape(op: Op, tensors: list[Tensor]) -> bool:
    return arguments.name_of(op) == "index" and all(
        t.dtype not in (torch.bool, torch.uint8) for t in tensors[1:]
    )

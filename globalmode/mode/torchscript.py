"""Counting the arithmetic of TorchScript, whose calls no torch function mode sees.

On global tensors its ops reach the engine like any others. On plain ones every rank does all the work, which
the summary has to say.
"""

import functools
from collections.abc import Callable
from typing import Any

from globalmode import _torch
from globalmode._torch import Op, raw
from globalmode.arguments import operands
from globalmode.cache import Cache
from globalmode.dispatch import GlobalTensor
from globalmode.engine import commands
from globalmode.mode.block import current_global_mode


@functools.cache
def count_torchscript() -> None:
    for owner in raw.SCRIPT_CALLABLES:
        owner.__call__ = _counting(owner.__call__)


def _counting(call: Callable[..., Any]) -> Callable[..., Any]:
    """Only the first call with given shapes is watched; later ones are taken to do as much work."""

    @functools.wraps(call)
    def counted(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not commands.is_traced() or not current_global_mode().is_enabled or _torch.is_intercepted():
            return call(script, *args, **kwargs)
        with _torch.no_torch_function():
            key = tuple((type(t), None if t.is_nested else t.shape) for t in operands(args, kwargs))
        counts = vars(script).setdefault("_globalmode_flops", Cache())
        if key in counts:
            result = call(script, *args, **kwargs)
        else:
            with _PlainFlops() as counter:  # type: ignore[no-untyped-call]
                result = call(script, *args, **kwargs)
            counts.keep(key, counter.flops)
        commands.report(flops=counts[key])
        return result

    return counted


class _PlainFlops(_torch.DispatchMode):
    flops = 0

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry  # slow to import

        kwargs = kwargs or {}
        with _torch.no_torch_function():
            if any(isinstance(tensor, GlobalTensor) for tensor in operands(args, kwargs)):
                return op(*args, **kwargs)
            count, kernel = flop_registry.get(op.overloadpacket), _torch.implicit_kernel(op)
            if count is None and kernel is not None and not _torch.has_own_kernel(op):  # in inference mode
                with self:
                    return kernel(*args, **kwargs)
            result = op(*args, **kwargs)
            self.flops += 0 if count is None else count(*args, **kwargs, out_val=result)
            return result

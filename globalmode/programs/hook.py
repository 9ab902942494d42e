"""The way in: a place in every module's `__call__`, which torch.compile traces, and `data_parallel`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from globalmode._torch import guards
from globalmode.dispatch import patches
from globalmode.mode import sharding
from globalmode.programs import calls

M = TypeVar("M", bound=nn.Module)


def data_parallel(module: M) -> M:
    """Have `module` recorded from its first call on, also outside a block, and then replayed. Returns it.

    Inside a block that happens unasked to calls that recur. The guards are the same, but if this module does
    not qualify, a warning says why.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"data_parallel() takes an nn.Module, not a {type(module).__name__}. "
            "For a pipeline, pass pipe.unet."
        )
    patches.apply()
    calls.sites_of(module).is_marked = True
    return module


class ModuleCalls:
    """Gives `Module.__call__` a function to call in its stead, or None."""

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Callable[..., Any] | None:
        if torch.compiler.is_compiling() or module is None:
            return None
        if sharding.is_on:
            sharding.before_call(module)
        return partial(calls.call_module, module) if calls.is_candidate(module) else None


def intercept_module_calls() -> None:
    guards.intercept_module_calls(ModuleCalls())

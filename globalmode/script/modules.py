"""`forward`: module code that follows its inputs into global mode."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

import globalmode as gm
from globalmode.containers import tensors_in
from globalmode.mode import block
from globalmode.sbp import broadcast

F = TypeVar("F", bound=Callable[..., Any])


def forward(method: F) -> F:
    """Run a method in global mode if it is handed global tensors outside any block.

    Source ops then give broadcast tensors on the placement of the first such argument. Inside a block,
    and on plain tensors, the method runs as it is.
    """
    if not inspect.isfunction(method):
        return method
    mode_for = _mode_for

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        mode = mode_for(args, kwargs)
        if mode is None:
            return method(*args, **kwargs)
        with mode:
            return method(*args, **kwargs)

    # TorchScript and FX look names up in the globals of a `forward`, and torch.compile counts its
    # recompilations by code object, so each wrapper gets the method's globals and code of its own.
    code = wrapper.__code__.replace(co_name=method.__name__, co_qualname=method.__qualname__)
    own = types.FunctionType(code, inspect.unwrap(method).__globals__, closure=wrapper.__closure__)
    return cast(F, functools.update_wrapper(own, method))


def _mode_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or block.thread.mode is not None:
        return None
    for tensor in tensors_in((args[1:], kwargs)):
        if isinstance(tensor, gm.GlobalTensor):
            return gm.global_mode(tensor.placement, (broadcast,) * tensor.placement.ndim)
    return None

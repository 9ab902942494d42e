"""The private APIs with which the kernels' package looks at modules, modes and diffusers' schedulers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as _home

is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
_has_function_mode = torch._C._is_torch_function_mode_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed, _is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_CALL, _CALL_WITH_HOOKS = torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl
_GET: Any = object.__getattribute__
_FIND = torch.nn.Module.__getattr__


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer wants to see every op. Each kernel's call asks this."""
    is_in_mode = _has_function_mode() or _count_dispatch_modes() > 0
    return is_in_mode or _is_transformed() or _is_tracing() or forward_ad._current_level >= 0


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test in C++ of whether other tensors have these types, shapes, strides, dtypes, devices and flags."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def are_calls_watched() -> bool:
    """Whether a tracer or a hook on all modules wants to see each call of a module."""
    if _home._global_forward_hooks or _home._global_forward_pre_hooks or _is_tracing():
        return True
    return bool(_home._global_backward_hooks or _home._global_backward_pre_hooks)


def calls_only_forward(module: torch.nn.Module) -> bool:
    """Whether calling the module is calling its class's `forward`, given that there are no global hooks."""
    own, cls = module.__dict__, type(module)
    if cls.__call__ is not _CALL or cls._call_impl is not _CALL_WITH_HOOKS:
        return False
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
        return False
    return not (own["_backward_hooks"] or own["_backward_pre_hooks"] or "_compiled_call_impl" in own)


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, without the microsecond that `Module.__getattr__` takes to find a parameter."""
    table = module._parameters
    return table[name] if name in table and name not in module.__dict__ else getattr(module, name)


def weight_and_bias(module: torch.nn.Module) -> tuple[Any, Any]:
    own = module.__dict__
    table = own["_parameters"]
    if "weight" in table and "bias" in table and "weight" not in own and "bias" not in own:
        return table["weight"], table["bias"]
    return module.weight, module.bias


def child(owner: Any, name: str) -> Any:
    """The same for a submodule, of an owner of any class."""
    cls = type(owner)
    try:
        if cls.__getattr__ is _FIND and cls.__getattribute__ is _GET and not hasattr(cls, name):
            own = owner.__dict__
            return own[name] if name in own else own["_modules"][name]
    except (AttributeError, KeyError):
        pass
    return getattr(owner, name)


def registered(module: torch.nn.Module) -> dict[str, Any]:
    """The children, parameters and buffers of a module, also of one that is still being built."""
    tables = (vars(module).get(name, {}) for name in ("_modules", "_parameters", "_buffers"))
    return {name: value for table in tables for name, value in table.items()}


def with_child(module: torch.nn.Module, name: str, child: torch.nn.Module | None) -> torch.nn.Module:
    """A shallow copy of a module, as it will be once the child is registered."""
    result = object.__new__(type(module))
    vars(result).update(vars(module), _modules={**module._modules, name: child})
    return result


CONVOLVE = "_conv_forward"
"""The method that a convolution's `forward` calls with its input, weight and bias."""

DDIM_VARIANCE = "_get_variance"


def step_index(scheduler: Any, timestep: torch.Tensor) -> int:
    """The step that an Euler scheduler is at. Like its `step`, this finds out from the first timestep."""
    if scheduler.step_index is None:
        scheduler._init_step_index(timestep)
    return int(scheduler.step_index)


def advance_scheduler(scheduler: Any) -> None:
    scheduler._step_index += 1

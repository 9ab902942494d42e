"""Giving a Python tensor object another tensor's memory and type, as `torch.utils.swap_tensors` does.

That function refuses a tensor that a graph, a view or a weak reference still uses, and loses its hooks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def swap(tensor: Tensor, other: Tensor) -> bool:
    """Exchange all that C++ knows of two leaves, but not their classes and attributes.

    This fails if C++ holds a weak pointer to `tensor`, as autocast's cache and a profile with shapes do.
    Either way, the hooks of `tensor` go with what `other` was.
    """
    hooks = {name: getattr(tensor, name) for name in _HOOKS if getattr(tensor, name) is not None}
    for name in hooks:
        setattr(tensor, name, None)
    try:
        torch._C._swap_tensor_impl(tensor, other)
        heir = tensor
    except RuntimeError:
        heir = other
    for name, table in hooks.items():
        setattr(heir, name, table)
    return heir is tensor


def is_in_use(tensor: Tensor) -> bool:
    """Whether C++ holds the tensor: a graph, a view or a scripted module."""
    return tensor._use_count() > 1  # type: ignore[no-any-return,attr-defined]


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` hold."""
    vars(tensor)["_is_param"] = True


def has_own_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def has_own_function(cls: type[Tensor]) -> bool:
    """Whether ops on a subclass run its code, if only the default that keeps the class of results."""
    return cls is not Tensor and cls.__torch_function__ is not torch._C._disabled_torch_function_impl


def replace_in_script(module: Any, replacements: Mapping[int, Tensor]) -> None:
    """Have a scripted module, whose attributes live in C++, take the replacement for each tensor, by id."""
    script = vars(module).get("_c")
    if script is None:  # it wraps one that has
        return
    for name, value in torch._C._jit_debug_module_iterators(script)["named_attributes"]:  # type: ignore[attr-defined]
        if "." in name:  # a child's
            continue
        if id(value) in replacements:
            script.setattr(name, replacements[id(value)])
        elif isinstance(value, list) and any(id(item) in replacements for item in value):  # as in an LSTM
            script.setattr(name, [replacements.get(id(item), item) for item in value])

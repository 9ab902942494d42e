"""What programs need of torch's inside: the compiler's quick checks, and a place in `Module.__call__`.

All of it is in C or in `torch.nn`, so none of it imports the compiler.
"""

import os
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._device import DeviceContext

_dynamo: Any = torch._C._dynamo

dict_version: Callable[[dict[Any, Any]], int] = _dynamo.guards.dict_version
"""A number that changes whenever a key or a value of the dict is replaced."""

with_torch_function = torch._C._EnableTorchFunction
set_grad_enabled = torch._C._set_grad_enabled
OPS_FILE = torch._ops.__file__
"""Of the code that finds and calls `torch.ops.namespace.name`."""
FunctionTable = type(torch._C._VariableFunctions)
CALL_METHOD = "_call_impl"
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def tensor_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function that tells whether tensors have these ones' types, shapes, strides, dtypes and devices."""
    guards = _dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


is_under_compiler: Callable[[], object] = _dynamo.eval_frame.get_eval_frame_callback
"""Whether a compiled function is running, perhaps between two of its graphs."""


def is_compiled_call(code: CodeType) -> bool:
    return code.co_filename.endswith(os.path.join("torch", "_dynamo", "eval_frame.py"))


def is_compiler_hint(attribute: str) -> bool:
    """Whether a tensor's attribute is a mark such as `mark_static_address` sets, which changes no value."""
    return attribute.startswith("_dynamo_")


def is_between_ops(frame: FrameType) -> bool:
    """Whether the frame is the call of a module or a compiled function, and not made by the dispatcher."""
    is_entry = frame.f_code.co_filename == torch.nn.modules.module.__file__ or is_compiled_call(frame.f_code)
    return is_entry and not torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch.DispatchKey.PythonTLSSnapshot
    )


def is_default_device_mode(mode: object) -> bool:
    return isinstance(mode, DeviceContext)


def intercept_module_calls(descriptor: object) -> None:
    """Where `descriptor` gives a module a function, calling the module calls that.

    `Module.compile` uses the same attribute on the module itself, and so comes first.
    """
    torch.nn.Module._compiled_call_impl = descriptor  # type: ignore[assignment]


def module_call(module: torch.nn.Module) -> Callable[..., Any]:
    """The module's `forward` with its hooks around it."""
    return module._call_impl


def is_opaque(module: torch.nn.Module) -> bool:
    """Whether it is one of torch's single layers, or compiled, so that a program has nothing to gain."""
    home = type(module).__module__
    if home.startswith("torch.nn."):
        return not vars(module).get("_modules")
    return home.startswith(("torch._dynamo.", "torch.jit."))

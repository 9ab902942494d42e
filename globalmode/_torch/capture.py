"""The private APIs by which TorchScript, FX and torch.compile read a function."""

import ast
from collections.abc import Callable
from typing import Any

import torch
import torch.fx._symbolic_trace
import torch.jit.frontend


def read_through(unwrap_function: Callable[[Any], Any], unwrap_call: Callable[[ast.Call], ast.expr]) -> None:
    """Have TorchScript and FX read `unwrap_function(f)` for `f`, and TorchScript `unwrap_call(c)` for `c`."""
    frontend: Any = torch.jit.frontend
    jit: Any = torch._jit_internal
    fx: Any = torch.fx._symbolic_trace
    build_call, get_closure, patch_function = (
        frontend.ExprBuilder.build_Call,
        jit.get_closure,
        fx._patch_function,
    )

    def build(context: Any, call: ast.Call) -> Any:
        inner = unwrap_call(call)
        return build_call(context, call) if inner is call else frontend.build_expr(context, inner)

    frontend.ExprBuilder.build_Call = staticmethod(build)
    jit.get_closure = lambda function: get_closure(unwrap_function(function))
    fx._patch_function = lambda function, count: patch_function(unwrap_function(function), count)


def outside_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, but the compiler is imported only when the result is called."""
    return torch._compile._disable_dynamo(function)


def parts_of_compiled(function: Any) -> tuple[Any, Any] | None:
    """For a function that `torch.compile` has made: a decorator with its options, and what that was given."""
    code = function.__code__
    if code.co_name != "compile_wrapper" or "_torchdynamo_orig_callable" not in vars(function):
        return None
    decorator = function.__closure__[code.co_freevars.index("self")].cell_contents
    return decorator, function._torchdynamo_orig_callable


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None

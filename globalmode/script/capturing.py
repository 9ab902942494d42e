"""Letting TorchScript and FX see a converted function as it was written.

TorchScript has no functions as values, so it cannot compile `gms.adapt(f)(x)`. Both tools also rebuild a
`forward` from its code object and closure, which `functools.wraps` does not carry over. Neither has a hook.
"""

import ast
import re
from typing import Any
from weakref import WeakSet

from globalmode._torch import capture

_ALIAS = re.compile(r"_?gms\d*")

wrappers: WeakSet[Any] = WeakSet()
"""The functions that `forward` made. An attribute would not do: other decorators copy attributes."""


def _unwrap_function(function: Any) -> Any:
    unbound = getattr(function, "__func__", function)
    return unbound.__wrapped__ if unbound in wrappers else function


def _unwrap_call(call: ast.Call) -> ast.expr:
    match call:
        case ast.Call(ast.Attribute(ast.Name(alias), "adapt" | "once" | "maybe_once"), [function], []):
            return function if _ALIAS.fullmatch(alias) else call
    return call


# On import, since `@torch.jit.script` may come before a converted file's first call of the runtime.
capture.read_through(_unwrap_function, _unwrap_call)

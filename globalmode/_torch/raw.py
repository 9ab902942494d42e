"""The functions of torch that take a tensor from Python to C++ past every hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from globalmode import _torch

TO_DLPACK = torch._C._to_dlpack

SCRIPT_SAVERS: list[tuple[Any, str]] = [
    *((torch._C.ScriptModule, name) for name in ("save", "save_to_buffer")),
    *((torch._C.ScriptModule, name) for name in ("_save_for_mobile", "_save_to_buffer_for_mobile")),
    *((torch._C.ScriptFunction, name) for name in ("save", "save_to_buffer")),
]
"""The class and name of each method that writes TorchScript to a file or a buffer."""


SCRIPT_CALLABLES: list[Any] = [torch._C.ScriptMethod, torch._C.ScriptFunction]


def script_tensors(script: Any) -> list[torch.Tensor]:
    """The weights, attributes and traced constants of a TorchScript module or function."""
    graphs: list[Any]
    if isinstance(script, torch._C.ScriptFunction):
        values, graphs = [], [script.graph]
    else:
        found = torch._C._jit_debug_module_iterators(script)  # type: ignore[attr-defined]
        values = [value for _, value in found["named_attributes_r"]]
        graphs = [m._get_method(name).graph for m in found["modules"] for name in m._method_names()]
    for graph in graphs:
        constants = graph.findAllNodes("prim::Constant")
        values += [node.output().toIValue() for node in constants if node.hasAttribute("value")]
    return [value for value in _torch.tree_flatten(values)[0] if isinstance(value, torch.Tensor)]


@contextmanager
def backed_by(wrapper: torch.Tensor, memory: torch.Tensor) -> Iterator[None]:
    """Let C++ code find `memory` in a wrapper subclass, which has none of its own."""
    with _torch.no_torch_function():
        before = _torch.with_version_of(wrapper, wrapper)
        _torch.data_property.__set__(wrapper, memory)
    try:
        yield
    finally:
        with _torch.no_torch_function():
            _torch.data_property.__set__(wrapper, before)

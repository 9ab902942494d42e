"""Questions that torch has neither a hook nor a flag for, answered from Python's call stack.

They rest on the names of torch's files, functions and variables. `tests/core/test_torch_frames.py` fails when
one of those changes.
"""

import dis
import os
import sys
from traceback import FrameSummary
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from globalmode.paths import PACKAGE

_ENGINE_FUNCTION = "_engine_run_backward"  # the innermost Python while autograd works on the calling thread
_MODULE_CALL = torch.nn.Module.__call__.__code__


def _paths(*names: str) -> tuple[str, ...]:
    """Files of torch, and folders where a name ends with a slash."""
    return tuple(os.path.join(os.path.dirname(torch.__file__), *name.split("/")) for name in names)


TORCH = _paths("")
LAYERS = _paths("nn/modules/")
WEIGHT_MAKERS = LAYERS + _paths("nn/parameter.py", "ao/nn/", "distributed/fsdp/")
FILE_LOADERS = _paths("serialization.py", "storage.py", "_utils.py", "distributed/checkpoint/")
FORWARDERS = _paths("overrides.py", "utils/_device.py")
"""These only pass a call on to the next mode."""


def without_interception(frame: FrameSummary) -> FrameSummary:
    """`Module.__call__`'s frame on the line where it would be, had nothing taken over the call."""
    code = torch.nn.Module.__call__.__code__
    if (frame.filename, frame.name) != (code.co_filename, code.co_name):
        return frame
    *_, (line, end_line, column, end_column) = (
        step.positions
        for step in dis.get_instructions(code)
        if step.opname.startswith("CALL") and step.positions
    )
    return FrameSummary(
        frame.filename, line, frame.name, end_lineno=end_line, colno=column, end_colno=end_column
    )


def caller() -> FrameType | None:
    """From inside a torch function mode: the code that called the torch function."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_filename.startswith((PACKAGE, *FORWARDERS))
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame


def is_called_from(paths: tuple[str, ...]) -> bool:
    frame = caller()
    return frame is not None and frame.f_code.co_filename.startswith(paths)


def is_under(names: frozenset[str], frame: FrameType | None) -> bool:
    """Whether `frame` runs inside a function with one of these names, or inside `Module.to` and its like."""
    while frame is not None:
        code = frame.f_code
        if code.co_name in names or (code.co_name == "_apply" and code.co_filename.startswith(TORCH)):
            return True
        frame = frame.f_back
    return False


def accumulating_leaf() -> torch.Tensor | None:
    """Straight from `__torch_dispatch__`: the leaf whose gradient autograd is storing with this op, if any.

    A leaf's hooks run under the same autograd node. Only the absence of Python frames tells autograd's ops
    from theirs.
    """
    issuer = sys._getframe(1).f_back
    if issuer is not None and issuer.f_code.co_name != _ENGINE_FUNCTION:
        return None
    leaf: torch.Tensor | None = getattr(torch._C._current_autograd_node(), "variable", None)
    return leaf


def starting_loader() -> tuple["DataLoader[Any]", object] | None:
    """The DataLoader and the iterator that are starting workers in this thread, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("loader"), DataLoader):
            return frame.f_locals["loader"], frame.f_locals["self"]
        frame = frame.f_back
    return None


def outermost_module() -> str | None:
    """The class of the module whose call this thread entered first, if it is in any."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame is not None:
        found = frame if frame.f_code is _MODULE_CALL else found
        frame = frame.f_back
    return None if found is None else type(found.f_locals["self"]).__name__

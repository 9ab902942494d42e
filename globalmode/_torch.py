"""Every private API of torch that globalmode relies on, so that an upgrade has one place to look."""

from typing import Any, TypeAlias

import torch

Op: TypeAlias = "torch._ops.OpOverload[..., Any]"
Schema: TypeAlias = torch._C.FunctionSchema


# Operators


def overloads(op: Any) -> list[Op]:
    """The overloads of a packet or of a `torch.library.custom_op`; an overload stands for itself."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [getattr(op, "_opoverload", op)]


def schema(op: Op) -> Schema:
    return op._schema


# Autograd


def in_backward() -> bool:
    """Whether this thread is running a backward pass; on a GPU that is a thread of torch's own."""
    return torch._C._current_graph_task_id() != -1

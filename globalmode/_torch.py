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


def aten_overloads(name: str) -> list[Op]:
    """The overloads, `out=` ones aside, that "add" or "add.Tensor" names; none if this torch lacks it."""
    base, _, overload = name.partition(".")
    packet = getattr(torch.ops.aten, base, None)
    if packet is None:
        return []
    return [
        getattr(packet, found.overload_name or "default")
        for found in packet._schemas.values()
        if overload in ("", found.overload_name or "default")
        and not any(argument.is_out for argument in found.arguments)
        and torch._C._dispatch_has_kernel(f"{found.name}.{found.overload_name}".rstrip("."))
    ]


# Autograd


def in_backward() -> bool:
    """Whether this thread is running a backward pass; on a GPU that is a thread of torch's own."""
    return torch._C._current_graph_task_id() != -1


# Communication

Work: TypeAlias = "torch._C._distributed_c10d.Work"

no_torch_function = torch._C.DisableTorchFunction
"""A context in which no `TorchFunctionMode` and no `__torch_function__` sees a call."""


def private_gloo(name: str, timeout: Any) -> Any:
    """A gloo backend among all ranks that torch does not list, so `destroy_process_group` spares it."""
    dist = torch.distributed
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    return torch._C._distributed_c10d.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), timeout)


def extension_device_type() -> str:
    """The name under which an out-of-tree accelerator has registered itself."""
    return torch._C._get_privateuse1_backend_name()

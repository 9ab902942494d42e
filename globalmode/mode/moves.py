"""`.to`, `.cuda`, `.cpu` and `.pin_memory` inside a block."""

from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.comm import world
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.dispatch.torch_function import call
from globalmode.engine import commands
from globalmode.mode import callers
from globalmode.mode.block import Block
from globalmode.tensor.plain_marks import note_copy
from globalmode.tensor.rng_states import is_rng_state
from globalmode.tensor.spec import can_be_global


def own_device(device: Any) -> torch.device:
    """This rank's device of the type that `device` names. A bare index means the accelerator."""
    if isinstance(device, int):
        accelerator = torch.accelerator.current_accelerator()
        return world.local_device("cuda" if accelerator is None else accelerator.type)
    device = torch.device(device)
    if device.type == "cuda" or device.type == _torch.extension_device_type():
        return world.local_device(device.type)
    return device  # type: ignore[no-any-return]


def _names_device(value: Any) -> bool:
    return isinstance(value, str | torch.device) or type(value) is int


def with_own_device(args: Any, kwargs: dict[str, Any]) -> tuple[torch.device | None, Any, dict[str, Any]]:
    """The device that the arguments of a `.to()` name, if any, and the arguments with this rank's in it."""
    if args and _names_device(args[0]):
        device = own_device(args[0])
        return device, (device, *args[1:]), kwargs
    if kwargs.get("device") is not None:
        device = own_device(kwargs["device"])
        return device, args, kwargs | {"device": device}
    return None, args, kwargs


def _to(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    device, rest, kwargs = with_own_device(args[1:], kwargs)
    if isinstance(tensor, GlobalTensor):
        return call(Tensor.to, (tensor, *rest), kwargs) if block.is_enabled else tensor.to(*rest, **kwargs)
    if device is None and rest and isinstance(rest[0], GlobalTensor):
        device = rest[0].device
    if device is None or device.type == "meta" or not block.is_explicit or not _may_spread(tensor):
        result = Tensor.to(tensor, *rest, **kwargs)
        if result is not tensor and not torch.compiler.is_compiling():
            note_copy(tensor, result)
        return result

    # The tensor is split where it is, so that only this rank's piece travels to the device.
    commands.compare(tensor)
    sharding = block.sharding(tuple(tensor.shape), tensor.device.type, can_sum=tensor.dtype != torch.bool)
    return call(Tensor.to, (redistribute.mirrored(tensor, sharding), *rest), kwargs)


def _may_spread(tensor: Tensor) -> bool:
    if not can_be_global(tensor) or isinstance(tensor, torch.nn.Parameter) or is_rng_state(tensor):
        return False
    return not callers.stays_plain()


def _cuda(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    options = dict(zip(("device", "non_blocking"), args[1:])) | kwargs
    return _to(block, Tensor.to, args[:1], options | {"device": "cuda"})


def _cpu(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _to(block, Tensor.to, args[:1], kwargs | {"device": "cpu"})


def _parse_to(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`Module.to` reads its arguments with this."""
    _, args, kwargs = with_own_device(args, kwargs)
    return func(*args, **kwargs)


def _pin_memory(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Where the CPU stands in for CUDA, there is nothing to pin memory for."""
    return args[0].clone() if world.device_type("cuda") == "cpu" else func(*args, **kwargs)


HANDLERS = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.pin_memory: _pin_memory,
    _torch.parse_to: _parse_to,
}

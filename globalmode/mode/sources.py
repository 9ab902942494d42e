"""Source ops: the factories, which make a tensor out of host data or out of nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from globalmode.arguments import operands
from globalmode.comm import world
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.dispatch.torch_function import call
from globalmode.engine import commands
from globalmode.mode import callers
from globalmode.mode.block import Block
from globalmode.mode.moves import own_device
from globalmode.tensor.rng_states import is_rng_state
from globalmode.tensor.spec import can_be_global, make_spec


def _functions(namespace: Any, names: str) -> list[Any]:
    return [getattr(namespace, name) for name in names.split() if hasattr(namespace, name)]


# These can be made piece by piece.
_CONSTANT: dict[Any, Any] = {torch.empty: None, torch.zeros: 0, torch.ones: 1, torch.full: ...}
UNINITIALISED = [
    *_functions(torch, "empty empty_strided empty_permuted empty_like"),
    *_functions(Tensor, "new_empty new_empty_strided"),
]
_RANDOM = _functions(torch, "rand randn randint randperm normal rand_like randn_like randint_like")
# These may return the memory that they are given.
_SHARING = _functions(torch, "as_tensor asarray")
# These take their defaults from a tensor.
_PATTERNED = [
    *_functions(torch, "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"),
    *_functions(Tensor, "new_empty new_empty_strided new_zeros new_ones new_full new_tensor"),
]
FACTORIES = {
    *_CONSTANT,
    *UNINITIALISED,
    *_RANDOM,
    *_SHARING,
    *_PATTERNED,
    *_functions(torch, "tensor scalar_tensor arange range linspace logspace eye tril_indices triu_indices"),
    *_functions(torch, "bartlett_window blackman_window hamming_window hann_window kaiser_window"),
    *_functions(torch.fft, "fftfreq rfftfreq"),
}
_SPARSE = _functions(torch, "sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_compressed_tensor")


def _local(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only the device changes: any index means this rank's."""
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": own_device(kwargs["device"])}
    if kwargs.get("pin_memory") and world.device_type("cuda") == "cpu":
        kwargs = kwargs | {"pin_memory": False}
    if block.is_enabled and _has_global(args, kwargs):
        return call(func, args, kwargs)
    return func(*args, **kwargs)


def _has_global(args: Any, kwargs: dict[str, Any]) -> bool:
    # Host data can be a long list, and torch reads the tensors in one as numbers anyway.
    return any(isinstance(value, GlobalTensor) for value in (*args, *kwargs.values()))


def moved_to(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    """The device that the block moves a result to, if the call leaves it to the default."""
    takes_device = func in _PATTERNED or (func in _SHARING and bool(operands(args[:1])))
    if not block.moves or takes_device or kwargs.get("device") is not None or must_stay(kwargs):
        return None
    assert block.placement is not None
    return None if torch.get_default_device().type == "meta" else world.local_device(block.placement.type)


def must_stay(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("out") is not None or bool(kwargs.get("pin_memory"))


def _plain(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A plain tensor, on the block's type of device."""
    device = moved_to(block, func, args, kwargs)
    if device is not None and callers.is_bookkeeping():
        device = None
    result = _local(block, func, args, kwargs)
    if func in UNINITIALISED:
        _equalise(result)
    if device is None or result.device == device or isinstance(result, GlobalTensor):
        return result
    return result.detach().to(device).requires_grad_(result.requires_grad)


def _equalise(uninitialised: Tensor) -> None:
    """A plain tensor has to be equal on all ranks, also where it is never filled.

    Weights are spared, since they are about to be filled, and zeroing would touch all of a model's memory.
    """
    if type(uninitialised) is Tensor and _is_repeated() and not callers.allocates_weights():
        uninitialised.detach().zero_()


def _is_repeated() -> bool:
    return world.world_size() > 1 and not world.is_led


def _legacy_new(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`x.new(2, 3)` is uninitialised, where `x.new([2, 3])` is not."""
    result = _local(block, func, args, kwargs)
    if all(isinstance(size, int | np.integer | torch.Size) for size in args[1:]):
        _equalise(result)
    return result


def _explicit(block: Block, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A global tensor with the block's sbp."""
    has_tensor_operand = func is torch.normal and bool(operands(args, kwargs))
    is_patterned = func in _PATTERNED or func in _SHARING or func is torch.tensor
    if must_stay(kwargs) or has_tensor_operand or (is_patterned and _has_global(args[:1], {})):
        return _local(block, func, args, kwargs)
    if callers.stays_plain():
        return _plain(block, func, args, kwargs)
    destination = moved_to(block, func, args, kwargs)
    kwargs = {name: _read(value) for name, value in kwargs.items()}
    args = tuple(map(_read, args))
    if kwargs.get("device") is not None:
        kwargs["device"] = own_device(kwargs["device"])
    requires_grad = kwargs.pop("requires_grad", None)
    if _uploads(func, args, kwargs):  # cut on the host, so that only this rank's piece travels
        destination, kwargs["device"] = kwargs["device"], torch.device("cpu")

    result = None
    if (func in _CONSTANT or func is torch.arange) and kwargs.get("layout") in (None, torch.strided):
        result = _by_piece(
            block, func, args, kwargs, destination or kwargs.get("device") or torch.get_default_device()
        )
    if result is None:
        result = _spread(block, func, func(*args, **kwargs), args, destination)
    return result.requires_grad_() if requires_grad else result


def _uploads(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call copies host data to another device."""
    device = kwargs.get("device")
    if (func is not torch.tensor and func not in _SHARING) or device is None or kwargs.get("copy") is False:
        return False
    is_on_host = all(tensor.is_cpu for tensor in operands(args, kwargs))
    is_foreign = bool(args) and not operands(args[:1]) and hasattr(args[0], "__cuda_array_interface__")
    return device.type not in ("cpu", "meta") and is_on_host and not is_foreign


def _read(value: Any) -> Any:
    return commands.read(value) if isinstance(value, GlobalTensor) else value


def _spread(block: Block, func: Any, whole: Tensor, args: Any, destination: torch.device | None) -> Tensor:
    """Keep this rank's piece of a tensor that was made whole, on the device where one process makes it."""
    if not can_be_global(whole) or is_rng_state(whole):
        return whole
    if func in _RANDOM:
        commands.compare(whole, func.__name__, is_random=True)
    elif func not in UNINITIALISED:
        commands.compare(whole, f"the result of {func.__name__}()")
    sharding = block.sharding(tuple(whole.shape), whole.device.type, can_sum=whole.dtype != torch.bool)
    may_share = func in _SHARING and bool(args) and not isinstance(args[0], list | tuple | int | float)
    if may_share or sharding.layout.is_broadcast:
        result: Tensor = (
            redistribute.mirrored(whole, sharding) if may_share else redistribute.borrowed(whole, sharding)
        )
    else:
        result = redistribute.resharded(whole, sharding)
    return result if destination is None else result.to(destination)


def _by_piece(
    block: Block, func: Any, args: Any, kwargs: dict[str, Any], device: torch.device
) -> Tensor | None:
    if device.type == "meta" or operands(args, kwargs):
        return None
    meta = func(*args, **(kwargs | {"device": "meta"}))
    sharding = block.sharding(tuple(meta.shape), device.type, can_sum=meta.dtype != torch.bool)
    if sharding.layout.is_partial or (func is torch.arange and sharding.layout.is_broadcast):
        return None
    options = [value for name, value in kwargs.items() if name != "device"]
    commands.compare(f"{func.__name__}({', '.join(map(str, (*args, *options)))})")
    spec = make_spec(sharding, meta.dtype, meta.stride())
    if func is not torch.arange:
        fill = (
            kwargs.get("fill_value", args[-1] if args else None)
            if _CONSTANT[func] is ...
            else _CONSTANT[func]
        )
        return commands.create(spec, fill)

    names = ("start", "end", "step") if len(args) > 1 or "end" in kwargs else ("end",)
    bounds = {"start": 0, "step": 1} | dict(zip(names, args)) | kwargs
    start, step = bounds["start"], bounds["step"]
    if not meta.is_floating_point() and not (isinstance(start, int) and isinstance(step, int)):
        return None  # only torch's kernel knows how it rounds these
    return commands.create(spec, commands.Arange(start, step))


LOCAL = dict.fromkeys([*FACTORIES, *_SPARSE], _local)
AUTO = LOCAL | dict.fromkeys(FACTORIES, _plain) | {Tensor.new: _legacy_new}
EXPLICIT = LOCAL | dict.fromkeys(FACTORIES, _explicit) | {Tensor.new: _legacy_new}

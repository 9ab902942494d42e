"""`adapt`: the calls that global mode cannot see by itself."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch

import globalmode as gm
from globalmode import _torch
from globalmode._torch import capture
from globalmode.comm import world
from globalmode.script import cuda_calls, seeds
from globalmode.script.cuda_calls import own, own_location, own_type, with_device
from globalmode.script.gathering import whole

F = TypeVar("F", bound=Callable[..., Any])

_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def adapt(function: F) -> F:
    """Wrap a function that makes a tensor, names a device or seeds a generator behind the mode's back.

    In one process and outside any block, the wrapped function does what it did.

    >>> adapt(torch.from_numpy)(np.arange(3))
    tensor([0, 1, 2])
    """
    if torch.compiler.is_dynamo_compiling():
        # The compiler can follow neither `cast` on a partial, nor a comparison of NumPy's functions.
        return partial(_call_in_graph, function, function.__name__)  # type: ignore[return-value]
    return cast(F, partial(_call, function))


def _call_in_graph(function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """What torch.compile can capture stays in the graph. The rest breaks it, as it did before."""
    if name == "autocast":
        return with_device(_own_type, 0, "device_type")(function, *args, **kwargs)
    if name in _CUDA_ADAPTERS and _own_type("cuda") == "cpu":
        return _CUDA_ADAPTERS[name](function, *args, **kwargs)
    is_seeded = name == "seed" and bool(args) and args[0] is not None
    if is_seeded or name in _CUDA_ADAPTERS or name == "from_numpy" or name.endswith("Tensor"):
        return function(*args, **kwargs)
    return _call_outside_graph(function, *args, **kwargs)


@_torch.constant_when_compiled
def _own_type(device_type: Any) -> Any:
    return own_type(device_type)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # after a graph break, this is compiled as a frame of its own
        return _call_outside_graph(function, *args, **kwargs)
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    if world.world_size() > 1 or cuda_calls.is_cpu_for_cuda() or gm.current_global_mode().is_enabled:
        if "device_map" in kwargs:
            return cuda_calls.load_on_own_gpu(function, *args, **kwargs)
        if adapter := adapter_of(function):
            return adapter(function, *args, **kwargs)
    return function(*args, **kwargs)


_call_outside_graph = capture.outside_graph(_call)


def _source(function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Under an explicit sbp, `.to` makes a global tensor that still shares the array's memory."""
    tensor: torch.Tensor = function(*args, **kwargs)
    return tensor.to(tensor.device)


def _legacy(on_host: Any, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    tensor: torch.Tensor
    device = kwargs.pop("device", None)
    if len(args) == 1 and isinstance(args[0], gm.GlobalTensor):
        tensor = args[0].view_as(args[0])
        if on_host is not torch.Tensor and tensor.dtype != on_host.dtype:
            raise TypeError(f"{function.__name__}() takes a tensor of {on_host.dtype}, not of {tensor.dtype}")
    else:
        tensor = on_host(*args, **kwargs)
        if args and all(isinstance(size, int | np.integer | torch.Size) for size in args):
            tensor.zero_()  # Uninitialised memory would differ between ranks.
    return tensor.to(own(device or (tensor.device if function is on_host else "cuda")))


def _locally(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with whole((args, kwargs)) as (args, kwargs), gm.global_mode(False):
        return function(*args, **kwargs)


def adapter_of(function: Any) -> Callable[..., Any] | None:
    """The answer never changes, so a program needs no guard on it, nor on the adapters that were not used."""
    if adapter := _ADAPTERS.get(function):
        return adapter
    for module, name, position in ("safetensors.torch", "load_file", 1), ("safetensors", "safe_open", 2):
        if getattr(sys.modules.get(module), name, None) is function:
            return with_device(own, position, "device")
    return None


_ADAPTERS: dict[Any, Callable[..., Any]] = {
    torch.from_numpy: _source,
    torch.frombuffer: _source,
    torch.Tensor: partial(_legacy, torch.Tensor),
    **{
        getattr(home, f"{kind}Tensor"): partial(_legacy, getattr(torch, f"{kind}Tensor"))
        for home in (torch, torch.cuda)
        for kind in _KINDS
    },
    torch.Generator: with_device(own, 0, "device"),
    torch.set_default_device: with_device(own, 0, "device"),
    torch.autocast: with_device(own_type, 0, "device_type"),
    torch.GradScaler: with_device(own_type, 0, "device", "cuda"),
    torch.load: with_device(own_location, 1, "map_location", None),
    torch.jit.load: with_device(own, 1, "map_location"),
    torch.hub.load_state_dict_from_url: with_device(own_location, 2, "map_location", None),
    **dict.fromkeys([torch.jit.trace, torch.jit.trace_module, torch.export.export], _locally),
    torch.nn.DataParallel: cuda_calls.data_parallel,
    **cuda_calls.CUDA_ADAPTERS,
    torch.seed: seeds.torch_seed,
    random.seed: seeds.seeded("a"),
    random.Random: seeds.seeded("x"),
    np.random.seed: seeds.seeded("seed", bits=32),
    np.random.RandomState: seeds.seeded("seed", bits=32),
    np.random.SeedSequence: seeds.seeded("entropy"),
    **{
        getattr(np.random, name): seeds.seeded("seed")
        for name in ("default_rng", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    },
}
_CUDA_ADAPTERS = {function.__name__: adapter for function, adapter in cuda_calls.CUDA_ADAPTERS.items()}

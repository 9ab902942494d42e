"""CUDA calls that the mode does not see: they get this rank's GPU, or a stand-in under `--device cpu`."""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from globalmode import _torch
from globalmode.comm import world
from globalmode.containers import map_tensors

_MOST_GPUS = 64


def is_cpu_for_cuda() -> bool:
    return world.device_type("cuda") == "cpu"


def has_cuda() -> bool:
    """Whether "cuda" names anything. If not, calls are left to fail or to warn as they would."""
    return is_cpu_for_cuda() or torch.cuda.is_available()


def own(device: Any) -> Any:
    """Any CUDA device as this rank's, in the same spelling. Other values pass through."""
    with _torch.no_torch_function():
        is_index = isinstance(device, int) and not isinstance(device, bool) and device >= 0
        is_named = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
        if not (is_index or is_named) or not has_cuda():
            return device
        result = world.local_device("cuda")
        return result if isinstance(device, torch.device) else str(result)


def own_type(device_type: Any) -> Any:
    return world.device_type(device_type) if isinstance(device_type, str) else device_type


def own_location(location: Any) -> Any:
    """A `map_location`. Without one, a checkpoint goes back to the GPU that saved it."""
    if not has_cuda():
        return location
    if callable(location):
        return "cpu" if is_cpu_for_cuda() else location
    if location is None or isinstance(location, dict):
        saved = ("cuda", *(f"cuda:{index}" for index in range(_MOST_GPUS)))
        given = {source: own(target) for source, target in (location or {}).items()}
        return dict.fromkeys(saved, own("cuda")) | given
    return own(location)


def own_device_map(devices: Any) -> Any:
    if isinstance(devices, dict):
        return {name: own(device) for name, device in devices.items()}
    is_spread = devices in ("auto", "balanced", "balanced_low_0", "sequential") and world.world_size() > 1
    result = own("cuda") if is_spread and has_cuda() else own(devices)
    # The two values that diffusers' pipelines take must become one that they take too: no index.
    return result.partition(":")[0] if devices in ("balanced", "cuda") else result


def load_on_own_gpu(function: Callable[..., Any], /, *args: Any, device_map: Any, **kwargs: Any) -> Any:
    """An adapter for Hugging Face's loaders."""
    device_map, local_rank = own_device_map(device_map), os.environ.get("LOCAL_RANK")
    if device_map != "cuda" or local_rank is None or not has_cuda():
        return function(*args, device_map=device_map, **kwargs)
    # To transformers, "cuda" is the GPU numbered LOCAL_RANK, which does not exist where ranks share GPUs.
    os.environ["LOCAL_RANK"] = str(world.local_device("cuda").index)
    try:
        return function(*args, device_map=device_map, **kwargs)
    finally:
        os.environ["LOCAL_RANK"] = local_rank


def with_device(
    convert: Callable[[Any], Any], position: int, keyword: str, *default: Any
) -> Callable[..., Any]:
    """An adapter that converts one argument, or `default` if that is given and the argument is not."""

    def adapter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], convert(args[position]), *args[position + 1 :])
        elif keyword in kwargs or default:
            kwargs[keyword] = convert(kwargs.get(keyword, *default))
        return function(*args, **kwargs)

    return adapter


def on_own_gpu(stand_in: Callable[[], Any]) -> Callable[..., Any]:
    """An adapter for a function of `torch.cuda` whose first argument, if it has one, is a device."""
    adapter = with_device(own, 0, "device")
    return lambda *args, **kwargs: stand_in() if is_cpu_for_cuda() else adapter(*args, **kwargs)


def unless_on_cpu(stand_in: Callable[[], Any]) -> Callable[..., Any]:
    return lambda function, *args, **kwargs: stand_in() if is_cpu_for_cuda() else function(*args, **kwargs)


def set_device(function: Callable[..., Any], device: Any) -> None:
    """Ranks have their GPUs already. One process may still choose."""
    if not is_cpu_for_cuda() and (world.world_size() == 1 or not has_cuda()):
        function(device)


class HostQueue:
    """A CUDA stream or event on the CPU, where work is complete as soon as it is queued."""

    _time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "HostQueue") -> float:
        return (end_event._time - self._time) * 1000

    def record_event(self, event: "HostQueue | None" = None) -> "HostQueue":
        event = event or HostQueue()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait(self, other: Any = None) -> None:
        pass

    synchronize = wait_stream = wait_event = wait


def data_parallel(kind: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.nn.Module:
    """A wrapper that keeps `.module` and its keys, and moves inputs to the GPU, but splits nothing."""
    if is_cpu_for_cuda() or not torch.cuda.is_available():
        wrapper: torch.nn.DataParallel[Any] = torch.nn.DataParallel.__new__(kind)
    else:
        wrapper = torch.nn.DataParallel.__new__(_OnOwnGpu)
        module.to(world.local_device("cuda"))
    torch.nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = module, []
    return wrapper


class _OnOwnGpu(torch.nn.DataParallel):  # type: ignore[type-arg]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        device = world.local_device("cuda")
        args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return self.module(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved model loads without globalmode."""
        return object.__new__, (torch.nn.DataParallel,), vars(self)


CUDA_ADAPTERS: dict[Any, Callable[..., Any]] = {
    torch.cuda.set_device: set_device,
    torch.cuda.is_available: unless_on_cpu(lambda: True),
    torch.cuda.current_device: unless_on_cpu(lambda: 0),
    torch.cuda.Event: unless_on_cpu(HostQueue),
    torch.cuda.stream: unless_on_cpu(nullcontext),
    torch.cuda.Stream: on_own_gpu(HostQueue),
    torch.cuda.current_stream: on_own_gpu(HostQueue),
    torch.cuda.device: on_own_gpu(nullcontext),
    torch.cuda.get_device_name: on_own_gpu(lambda: "cpu"),
    torch.cuda.synchronize: on_own_gpu(lambda: None),
    torch.cuda.reset_peak_memory_stats: on_own_gpu(lambda: None),
    torch.cuda.reset_max_memory_allocated: on_own_gpu(lambda: None),
    torch.cuda.memory_allocated: on_own_gpu(lambda: 0),
    torch.cuda.max_memory_allocated: on_own_gpu(lambda: 0),
    torch.cuda.memory_reserved: on_own_gpu(lambda: 0),
    torch.cuda.max_memory_reserved: on_own_gpu(lambda: 0),
}

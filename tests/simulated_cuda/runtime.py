"""The devices: starting CUDA, the current device, memory, copies and kernels."""

import contextlib
import ctypes
import functools
import os
import types
import weakref
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import simulated_device
from tests.simulated_cuda import streams
from tests.simulated_device import on_host

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass
class Block:
    """Pinned memory. torch rounds it up to a power of two, and never gives it back."""

    size: int
    holder: weakref.ref
    last_copy: dict = field(default_factory=dict)


@dataclass
class Machine:
    gpus: int = 0
    visible: list | None = None
    """CUDA_VISIBLE_DEVICES as the driver read it, which it does once."""
    allocator_settings: str | None = None
    contexts: set = field(default_factory=set)
    storages: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    peak_bytes: int = 0
    memory_limit: int = 80 << 30
    pinned: list = field(default_factory=list)
    launches: list = field(default_factory=list)
    """Each op's name, with the dtype of its first tensor."""


machine = Machine()


def is_installed():
    return machine.gpus > 0


def _listed():
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(range(machine.gpus)) if listed is None else [int(n) for n in listed.split(",") if n]


def driver_device_count():
    if machine.visible is None:
        machine.visible = _listed()
    return len(machine.visible)


def _start():
    if not driver_device_count():
        raise RuntimeError("No CUDA GPUs are available")
    machine.allocator_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
    torch.cuda.default_generators = tuple(torch.Generator() for _ in machine.visible)
    for generator in torch.cuda.default_generators:
        generator.seed()


def _use(index):
    if not 0 <= index < len(machine.visible):
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    machine.contexts.add(machine.visible[index])
    return index


def memory_allocated(device=None):
    index = streams.index_of(device) if torch.cuda.is_initialized() else None
    return sum(storage.nbytes() for storage in machine.storages if storage.device.index == index)


def install(library, gpus):
    machine.gpus = gpus
    guard = ctypes.CDLL(library)

    def exchange_device(index):
        if index < 0:
            return -1
        before = torch.cuda.current_device()
        guard.set_device(index)
        return before

    def set_device(index):
        torch.cuda.init()
        guard.set_device(_use(index))

    vars(torch._C).update(
        _cuda_init=_start,
        _cuda_getDeviceCount=driver_device_count,
        _cuda_getDevice=lambda: guard.current_device(),
        _cuda_setDevice=set_device,
        _cuda_emptyCache=lambda: None,
        _cuda_getCurrentRawStream=lambda index: id(streams.current_stream(index)),
    )
    vars(torch.cuda).update(
        _cudart=object(),
        # Without torch's own checks of the hardware.
        _queued_calls=[c for c in torch.cuda._queued_calls if c[0].__module__ != "torch.cuda"],
        _device_count_nvml=lambda: len(_listed()),
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        _get_device_properties=lambda index: types.SimpleNamespace(
            uuid=f"GPU-{machine.visible[index]}", name="simulated", major=9, minor=0
        ),
        memory_allocated=memory_allocated,
        memory_reserved=memory_allocated,
        max_memory_allocated=lambda device=None: machine.peak_bytes,
        mem_get_info=lambda device=None: (
            machine.memory_limit - memory_allocated(device),
            machine.memory_limit,
        ),
    )
    for name in "Stream Event stream current_stream synchronize is_current_stream_capturing".split():  # noqa: SIM905
        setattr(torch.cuda, name, getattr(streams, name))
    torch.Tensor.record_stream = lambda tensor, stream: None  # Device memory is never reused here.
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.is_available = torch.cuda.is_available
    torch.accelerator.device_count = torch.cuda.device_count
    simulated_device.register_kernels("CUDA", _run, _allocate, _allocate_on_host, {"copy_": _copy})


# Memory


class _Pattern(torch.Tensor):
    """Only a subclass can be made without an allocator. Its views have its dispatch keys, and are plain."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def _point_at(tensor, alias):
    memory = alias.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.memory = memory
    machine.storages.add(storage)
    if memory.nbytes() >= 1 << 16:
        allocated = memory_allocated(tensor.device)
        if allocated > machine.memory_limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        machine.peak_bytes = max(machine.peak_bytes, allocated)
    geometry = alias.storage_offset(), alias.shape, alias.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *geometry)


def _on_device(alias, device):
    device = torch.device("cuda", _use(streams.index_of(device)))
    pattern = torch.Tensor._make_wrapper_subclass(_Pattern, (0,), device=device, dtype=alias.dtype)
    return _point_at(aten.as_strided.default.redispatch(_CPU, pattern, (0,), (1,)), alias)


def _allocate(op, *args, device=None, pin_memory=None, **kwargs):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    with torch._C.DisableTorchFunction():
        torch.cuda.init()
        return _on_device(op(*args, device=torch.device("cpu"), **kwargs), device)


def _allocate_on_host(stock, keys, *args, pin_memory=None, **kwargs):
    tensor = stock.call_boxed(keys, *args, **kwargs)
    if pin_memory:
        storage = tensor.untyped_storage()
        size = 1 << max(storage.nbytes() - 1, 0).bit_length()
        for block in machine.pinned:
            if block.size == size and block.holder() is None and streams.is_complete(block.last_copy):
                block.holder = weakref.ref(storage)
                break
        else:
            machine.pinned.append(block := Block(size, weakref.ref(storage)))
        storage.block, storage.is_page_locked = block, True
    return tensor


def _copy(target, source, non_blocking=False):
    with torch._C.DisableTorchFunction():
        reads, writes = ([t] if t.is_cuda else [] for t in (source, target))
        stream = streams.current_stream((reads + writes)[0].device)
        other = streams.current_stream((reads + writes)[-1].device)
        stream.wait_stream(other)  # A copy between two GPUs joins their current streams.
        stream.launch("copy_", reads, writes)
        other.wait_stream(stream)
        machine.launches.append(("copy_", target.dtype))
        host = source if source.is_cpu else target
        block = getattr(host.untyped_storage(), "block", None) if non_blocking else None
        if host.is_cpu and block is None:
            streams.host_waits(stream.clock, "upload" if source.is_cpu else "download")
        if block is not None:
            block.last_copy[stream] = stream.clock[stream]
        if block is not None and target.is_cpu:
            stream.on_completion(functools.partial(target.data.copy_, on_host(source).clone()))
            target.fill_(torch.nan if target.is_floating_point() else 113)
            return target
        if block is not None:
            _keep_unchanged(stream, source)
        on_host(target).copy_(on_host(source))
        return target


def _keep_unchanged(stream, source):
    def contents(storage):
        return torch.empty(0, dtype=torch.uint8).set_(storage)

    holder, before = weakref.ref(source.untyped_storage()), contents(source.untyped_storage()).clone()

    def check():
        if (storage := holder()) is not None and not torch.equal(contents(storage), before):
            raise RuntimeError("the host wrote to pinned memory that an upload was still reading")

    stream.on_completion(check)


# Kernels


def _run(op, *args, **kwargs):
    """Run any op on the CPU, on the same memory, as one launch on its device's current stream."""
    with torch._C.DisableTorchFunction():
        name = op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {t.device for t in tensors if t.is_cuda or (t.ndim and not name.startswith("index"))}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {devices}")
        stream = streams.current_stream(devices.pop() if devices else kwargs["device"])
        values = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
        written = [values.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        stream.launch(
            name, [t for t in tensors if t.is_cuda], list(filter(torch.is_tensor, tree_leaves(written)))
        )
        machine.launches.append((name, tensors[0].dtype if tensors else None))
        if simulated_device.needs_values(op, name, args, kwargs):
            streams.host_waits(stream.clock, name)

        aliases = {id(tensor): on_host(tensor) for tensor in tensors}
        host_args, host_kwargs = tree_map_only(torch.Tensor, lambda t: aliases[id(t)], (args, kwargs))
        with _drawing_on(stream.device, op):
            result = simulated_device.call_on_host(op, host_args, host_kwargs)
        originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}

        def returned(alias):
            tensor = originals.get(id(alias))
            if tensor is None:
                tensor = _on_device(alias, stream.device)
            elif (alias.shape, alias.stride()) != (tensor.shape, tensor.stride()):
                _point_at(tensor, alias)  # It was resized.
            vars(tensor.untyped_storage()).setdefault("uses", {})[stream, True] = stream.clock[stream]
            return tensor

        return tree_map_only(torch.Tensor, returned, result)


@contextlib.contextmanager
def _drawing_on(device, op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())

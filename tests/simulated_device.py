"""A second type of device, "sim", that behaves as a GPU does towards the host.

Its tensors are plain `torch.Tensor`s that `numpy()` and gloo refuse. Ops refuse mixed devices where CUDA
does, it has a random stream of its own, and `watch()` counts copies and the waits that CUDA would make.
An asynchronous download holds rubbish until the next wait. Memory and arithmetic are really the CPU's.

Installing it cannot be undone and makes it torch's accelerator, so only do that in a process of its own:
see `on_devices` in `tests/devices`. For what only `torch.cuda` has, see `tests/simulated_cuda`.
"""

import contextlib
import functools
import math
import warnings
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
TYPE = "sim"

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only change a tensor's metadata, so the CPU's code serves any device.
_VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_VIEWS += ["set_.source_Storage_storage_offset", "set_.source_Storage", "set_.source_Tensor", "is_set_to"]
# Left to themselves, these would look for a kernel of the backend's own.
_WHOLE = ["convolution", "convolution_backward"]
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", *_INDEXING}
_REFUSE_HOST_SCALARS = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clamp_max", "clamp_max_"}


class Copy(NamedTuple):
    bytes: int
    is_pinned: bool
    is_blocking: bool


@dataclass(eq=False)
class Activity:
    """What the device did. `syncs` names the cause of each wait, and `ops` each op with its first shape."""

    uploads: list = field(default_factory=list)
    downloads: list = field(default_factory=list)
    syncs: list = field(default_factory=list)
    ops: list = field(default_factory=list)

    def shapes(self, op):
        return [shape for name, shape in self.ops if name == op]


_watchers = []
_downloads_under_way = []
_events_under_way = []
_libraries = []


@contextlib.contextmanager
def watch():
    activity = Activity()
    _watchers.append(activity)
    try:
        yield activity
    finally:
        _watchers.remove(activity)


@dataclass
class Memory:
    """What has been allocated within `capped`."""

    limit: float
    peak: int = 0
    storages: list = field(default_factory=list)

    @property
    def allocated(self):
        self.storages = [(held, size) for held, size in self.storages if held() is not None]
        return sum(size for _, size in self.storages)


@contextlib.contextmanager
def capped(limit=math.inf):
    """Count the device's memory, and run out of it at `limit` bytes."""
    torch.sim.memory = Memory(limit)
    try:
        yield torch.sim.memory
    finally:
        torch.sim.memory = None


@contextlib.contextmanager
def capture():
    """As during the capture of a CUDA graph: the stream says so, and waiting for it is an error."""
    torch.sim.capturing = True
    try:
        yield
    finally:
        torch.sim.capturing = False


def on_host(tensor):
    """The memory of a tensor as a CPU tensor, without being counted."""
    if tensor.device.type not in (TYPE, "cuda"):
        return tensor
    memory = getattr(tensor.untyped_storage(), "memory", None)
    with torch._C.DisableTorchFunction():
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
        alias.set_(alias.untyped_storage() if memory is None else memory, *_geometry(tensor))
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


class Event:
    """The device is as slow as it may be: an event has passed only once the host has waited."""

    def record(self, stream=None):
        _events_under_way.append(self)

    def query(self):
        if torch.sim.capturing:
            raise RuntimeError("query: operation not permitted when stream is capturing")
        return self not in _events_under_way

    def synchronize(self):
        if not self.query():
            _sync("event")


class Backend:
    """`torch.sim`, with the part of `torch.cuda`'s interface that torch and globalmode use."""

    Event = Event

    def __init__(self):
        self.generator = torch.Generator()
        self.capturing = False
        self.memory = None

    def mem_get_info(self):
        return self.memory.limit - self.memory.allocated, self.memory.limit

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def current_stream(self, device=None):
        return None

    def device(self, device):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        """Only so that autocast can be turned off: the device has no autocast kernels."""
        return [torch.float16, torch.bfloat16]

    def is_current_stream_capturing(self):
        return self.capturing

    def synchronize(self, device=None):
        _sync("synchronize")

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed ^ 0x5EED)  # As on a GPU, a seed gives other draws than on the CPU.

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


def install():
    if _libraries:
        return
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(TYPE, Backend())
    register_kernels("PrivateUse1", _run, _allocate, _allocate_on_host, {"_copy_from": _copy})

    # deepcopy clones whole storages, with an allocator that a Python backend cannot have.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda s: _storage(s.memory.clone()) if s.device.type == TYPE else clone(s)


def register_kernels(key, run, allocate, allocate_on_host, copies):
    """Serve every op of a dispatch key by `run(op, ...)`, and let the host's allocations be pinned."""
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallback])
    fallback.fallback(run, key)

    own = {
        "empty.memory_format": functools.partial(allocate, aten.empty.memory_format),
        "empty_strided": functools.partial(allocate, aten.empty_strided.default),
        **copies,
        **{name: functools.partial(_overload(name).redispatch, _CPU) for name in _VIEWS},
        **{name: functools.partial(run, _overload(name)) for name in _WHOLE},
    }
    # Many ops would otherwise reach the fallback only as the several steps of their generic form.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualname in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualname.partition("::")
        is_generic = any(has_kernel(qualname, f"CompositeExplicitAutograd{x}") for x in ("", "NonFunctional"))
        if namespace == "aten" and is_generic and has_kernel(qualname, "CPU"):
            own.setdefault(name, functools.partial(run, _overload(name)))
    for name, kernel in own.items():
        kernels.impl(name, kernel, key)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being replaced.
        for name in ("empty.memory_format", "empty_strided"):
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            kernels.impl(name, functools.partial(allocate_on_host, stock), "CPU", with_keyset=True)
        kernels.impl("is_pinned", lambda tensor, device=None: _is_pinned(tensor), "CPU")
        kernels.impl(
            "_pin_memory", lambda t, device=None: torch.empty_like(t, pin_memory=True).copy_(t), "CPU"
        )


def _overload(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def _note(kind, event):
    for activity in _watchers:
        getattr(activity, kind).append(event)


def _sync(cause):
    if torch.sim.capturing:
        raise RuntimeError(f"{cause}: operation not permitted when stream is capturing")
    _note("syncs", cause)
    _events_under_way.clear()
    while _downloads_under_way:
        target, values = _downloads_under_way.pop(0)
        target.data.copy_(values)


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(TYPE, 0), memory.nbytes()
    )
    storage.memory = memory
    if (counted := torch.sim.memory) is not None:
        if (allocated := counted.allocated + memory.nbytes()) > counted.limit:
            raise torch.OutOfMemoryError(f"{TYPE} out of memory")
        counted.peak = max(counted.peak, allocated)
        counted.storages.append((weakref.ref(storage), memory.nbytes()))
    return storage


def _point_at(tensor, alias):
    storage = _storage(alias.untyped_storage())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *_geometry(alias))


def _on_device(alias):
    return _point_at(torch._C._acc.create_empty_tensor((0,), alias.dtype), alias)


def _allocate(op, *args, device=None, pin_memory=None, **kwargs):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if device is not None and device.index:
        raise RuntimeError(f"invalid device ordinal: {device}")
    with torch._C.DisableTorchFunction():
        return _on_device(op(*args, device=torch.device("cpu"), **kwargs))


def _allocate_on_host(stock, keys, *args, pin_memory=None, **kwargs):
    tensor = stock.call_boxed(keys, *args, **kwargs)
    if pin_memory:
        tensor.untyped_storage().is_page_locked = True
    return tensor


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def _copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if source.device.type == target.device.type:
            on_host(target).copy_(on_host(source))
            return target
        host = source if source.is_cpu else target
        copy = Copy(target.numel() * target.itemsize, _is_pinned(host), not non_blocking)
        _note("uploads" if source.is_cpu else "downloads", copy)
        if not non_blocking:
            _sync("upload" if source.is_cpu else "download")
        if non_blocking and target.is_cpu and copy.is_pinned:
            _downloads_under_way.append((target, on_host(source).clone()))
            target.fill_(torch.nan if target.is_floating_point() else 113)
        else:
            on_host(target).copy_(on_host(source))
        return target


def _run(op, *args, **kwargs):
    """Run any op on the CPU, on the same memory."""
    with torch._C.DisableTorchFunction():
        name = op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        _check_devices(op, name, args, kwargs)
        _note("ops", (name, tuple(tensors[0].shape) if tensors else ()))
        if needs_values(op, name, args, kwargs):
            _sync(name)

        aliases = {id(tensor): on_host(tensor) for tensor in tensors}
        host_args, host_kwargs = tree_map_only(torch.Tensor, lambda t: aliases[id(t)], (args, kwargs))
        with (
            _own_random_stream() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext()
        ):
            result = call_on_host(op, host_args, host_kwargs)

        originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
        for tensor in tensors:
            alias = aliases[id(tensor)]
            if _geometry(alias) != _geometry(tensor):
                _point_at(tensor, alias)  # It was resized.
        return tree_map_only(
            torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else _on_device(t), result
        )


def call_on_host(op, args, kwargs):
    # A number that torch had wrapped in a tensor arrives bare, which only another overload takes.
    types = [str(argument.type) for argument in op._schema.arguments]
    has_number = any(t == "Tensor" and isinstance(arg, int | float) for t, arg in zip(types, args))
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    return (op.overloadpacket if has_number else op)(*args, **kwargs)


def _check_devices(op, name, args, kwargs):
    arguments = op._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args)) | kwargs
    takes_scalars = name in _TAKE_HOST_SCALARS or torch.Tag.pointwise in op.tags
    for argument in arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        for value in tree_leaves(values.get(argument.name)):
            if isinstance(value, torch.Generator):
                raise RuntimeError(f"Expected a '{TYPE}' device type for generator but found 'cpu'")
            if not isinstance(value, torch.Tensor) or value.device.type == TYPE:
                continue
            if name in _INDEXING and argument.name == "indices":
                _note("uploads", Copy(value.numel() * value.itemsize, False, True))
                _sync("upload")
            elif value.ndim or is_written or not takes_scalars or name in _REFUSE_HOST_SCALARS:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found at least two devices, "
                    f"{TYPE}:0 and {value.device}! (when checking argument {argument.name} of {op})"
                )
            elif name in _INDEXING and argument.name == "self":
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the indexed tensor"
                )


def needs_values(op, name, args, kwargs):
    """Whether the host needs a value from the device: the result itself, or its shape."""
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool and not index.is_cpu for index in args[1])
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@contextlib.contextmanager
def _own_random_stream():
    host_state = torch.get_rng_state()
    torch.set_rng_state(torch.sim.get_rng_state())
    try:
        yield
    finally:
        torch.sim.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(host_state)

"""Every private API of torch that globalmode relies on, so that an upgrade has one place to look."""

import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeAlias

import torch
import torch.utils._contextlib
import torch.utils._python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_map as tree_map

from globalmode._torch.backward import after_backward as after_backward
from globalmode._torch.backward import backward_pass_id as backward_pass_id
from globalmode._torch.backward import backward_under as backward_under
from globalmode._torch.backward import before_using_grad as before_using_grad
from globalmode._torch.backward import current_node as current_node
from globalmode._torch.backward import grad_property as grad_property
from globalmode._torch.backward import has_accumulation_hooks as has_accumulation_hooks
from globalmode._torch.backward import in_backward as in_backward
from globalmode._torch.backward import is_plain_backward as is_plain_backward
from globalmode._torch.backward import keeps_graph as keeps_graph
from globalmode._torch.backward import leaf_behind as leaf_behind
from globalmode._torch.backward import only_accumulates as only_accumulates
from globalmode._torch.backward import saved_tensor_hooks as saved_tensor_hooks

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


def _composite(op: Op, *keys: str) -> Callable[..., Any] | None:
    for name in keys:
        key = getattr(torch.DispatchKey, name)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def implicit_kernel(op: Op) -> Callable[..., Any] | None:
    """The kernel that autograd would have replaced the op by, had inference mode not skipped autograd."""
    return _composite(op, "CompositeImplicitAutograd") if torch._C._dispatch_has_kernel(op.name()) else None


def has_own_kernel(op: Op) -> bool:
    """Whether a backend overrides the op's implicit kernel."""
    return any(
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        for key in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
    )


def explicit_kernel(op: Op) -> Callable[..., Any] | None:
    """The op's kernel for all backends. Only some of these are written in terms of other ops."""
    return _composite(op, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@cache
def _fake_mode() -> Any:
    mode = torch._subclasses.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # unbounded, and callers keep their own
    return mode


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Tensors made here have shapes, strides and devices but no memory. Errors are raised, not logged."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with _fake_mode():
            yield
    finally:
        log.disabled = was_disabled


# Tensors and subclasses

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
forbid_data_ptr: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr
"""Have C++ code that asks for the tensor's data pointer raise, rather than follow a null pointer."""
_make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
_no_dispatch = torch._C._DisableTorchDispatch
no_subclass_function = torch._C.DisableTorchFunctionSubclass
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
copy_each = torch._foreach_copy_
weight_norm = torch._weight_norm
TensorBase = torch._C.TensorBase
data_property: Any = TensorBase.__dict__["data"]
_set_data = data_property.__set__
parse_to: Callable[..., Any] = torch._C._nn._parse_to
"""What `.to()` makes of its arguments: device, dtype, non_blocking and memory format."""


TRANSFORMED = "under forward-mode differentiation or torch.func"
_forward_ad = torch.autograd.forward_ad
_default_dtype = torch.get_default_dtype
_any_autocast = torch._C._is_any_autocast_enabled
is_in_transform = torch._C._are_functorch_transforms_active


def call_context() -> object:
    """The settings, grad mode aside, that change what a torch function does."""
    if _forward_ad._current_level >= 0 or is_in_transform():
        return TRANSFORMED
    return (_default_dtype(), autocast_dtypes()) if _any_autocast() else _default_dtype()


def kernel_choices() -> tuple[object, ...]:
    """The settings that pick the kernels of attention and convolution, and so their results' strides."""
    c = torch._C
    return (
        *(c._get_flash_sdp_enabled(), c._get_mem_efficient_sdp_enabled(), c._get_math_sdp_enabled()),
        *(c._get_cudnn_sdp_enabled(), *c._get_sdp_priority_order()),
        *(c._get_cudnn_enabled(), c._get_mkldnn_enabled()),
    )


def autocast_dtypes() -> tuple[tuple[str, torch.dtype], ...]:
    """Each type of device on which autocast is on, with the dtype that it casts to."""
    if not _any_autocast():
        return ()
    extension = extension_device_type()
    kinds = ["cpu", "cuda", *[extension] * hasattr(torch, extension)]
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def set_bits(tensor: torch.Tensor, bits: tuple[bool, bool]) -> torch.Tensor:
    """Mark a tensor as lazily conjugated or negated, or as not so."""
    torch._C._set_conj(tensor, bits[0])
    torch._C._set_neg(tensor, bits[1])
    return tensor


_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE = torch.DispatchKey.Conjugate, torch.DispatchKey.Negative


def heed_bits() -> None:
    """Inside `__torch_dispatch__`, have ops honour lazy conjugation and negation again until it returns.

    torch turns both off there, so a kernel that calls `.conj()` itself would be silently wrong.
    """
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)


def has_own_function(kind: Any) -> bool:
    """Whether a subclass of Tensor takes part in `__torch_function__`, as `Parameter` does not."""
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether a subclass runs its ops itself. The compiler's stand-ins and Python devices do not count."""
    if type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl:
        return False
    is_stand_in = type(tensor).__module__.startswith("torch._subclasses.")
    return not is_stand_in and tensor.device.type != extension_device_type()


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor's memory was written, if torch counts."""
    return None if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(version, tensors))


def with_version_of(source: torch.Tensor, tensor: torch.Tensor) -> Any:
    """A new tensor like `tensor`, on its memory, that shares the version counter of `source`."""
    with no_torch_function():
        with _no_dispatch():
            result = _make_subclass(type(tensor), source)
        _set_data(result, tensor)
    return result


def base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def add_repr_suffix(text: str, suffix: str) -> str:
    """Add "grad_fn=..." or the like to a tensor's repr, breaking the line where torch would."""
    return torch._tensor_str._add_suffixes(text[:-1], [suffix], len("tensor("), force_newline=False)  # type: ignore[no-any-return]


def own_tensors(module: torch.nn.Module) -> Sequence[dict[str, Any]]:
    """The tables that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A mode that sees aten ops, without the import of torch.compile that torch's own brings with it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording a graph, into which no rank's piece may go."""
    return is_jit_tracing() or _fx_recorder() is not None


def _fx_recorder() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


def is_fx_constant(tensor: torch.Tensor) -> bool:
    """Whether `make_fx` is recording real tensors, and this one does not come from its graph's inputs."""
    recorder = _fx_recorder()
    if recorder is None or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        return False
    return tensor not in recorder.tracer.tensor_tracker


def decorate(context: Callable[[], AbstractContextManager[Any]], function: Any) -> Any:
    """Run a function in a context; for a generator, each step of it."""
    return torch.utils._contextlib.context_decorator(context, function)


function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


def remove_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Take a mode off this thread's stack, wherever it lies."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)


# Custom ops


def is_op(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload)


def is_op_or_packet(value: object) -> bool:
    return issubclass(type(value), torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether this is one of the stand-ins that torch.compile traces with."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def is_tracing_for_compiler() -> bool:
    """Whether torch.compile or torch.export is at work, also in the stages after bytecode tracing."""
    return torch._guards.TracingContext.try_get() is not None


def reads_value(op: Op) -> bool:
    """Whether this is an op behind `item()`, `float()` and `bool()`."""
    aten = torch.ops.aten
    return op in (aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its second or so of importing the compiler."""
    function._dynamo_marked_constant = True
    return function


def autograd_restored() -> Any:
    """A context in which autograd records again inside an op's kernel, where the dispatcher turns it off."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def cuda_stream_handle(index: int) -> int:
    """The current stream of a GPU, without the microseconds that making a `torch.cuda.Stream` takes."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_intercepted() -> bool:
    """Whether a dispatch mode, a functorch transform or `torch.jit.trace` wants to see every op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


# Files


def before_saving(callback: Callable[[str], None]) -> None:
    """Be told each path that `torch.save` opens, which it does without Python's `open`."""
    writer: Any = torch.serialization._open_zipfile_writer_file
    start = writer.__init__

    def announced(self: Any, name: str) -> None:
        callback(name)
        start(self, name)

    writer.__init__ = announced


# Living beside the compiler; `_torch.compiler` has what is needed to work with it


def untraced() -> AbstractContextManager[Any]:
    """A context in which no dispatch mode sees an op: tensors are real, and nothing is recorded."""
    if not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    return torch.utils._python_dispatch._disable_current_modes()


@contextmanager
def unseen() -> Iterator[None]:
    """For our own work on plain tensors, which no mode, transform or tracer of the user's may touch."""
    tracer = torch._C._get_tracing_state() if is_jit_tracing() else None
    if tracer is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with no_torch_function(), torch._C._DisableFuncTorch(), untraced():
            yield
    finally:
        if tracer is not None:
            torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def when_compiler_loads(callback: Callable[[], None]) -> None:
    """Call back now if the compiler has been imported, and otherwise as soon as it has."""

    class Finder:
        def find_spec(self, name: str, *_: Any) -> Any:
            if name != "torch._dynamo" or self not in sys.meta_path:
                return None
            position = sys.meta_path.index(self)
            del sys.meta_path[position]
            spec: Any = importlib.util.find_spec(name)
            sys.meta_path.insert(position, self)  # the caller may only be looking
            execute = spec.loader.exec_module

            def execute_and_call(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                callback()

            spec.loader.exec_module = execute_and_call
            return spec

    if "torch._dynamo" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, Finder())


# Communication

Work: TypeAlias = "torch._C._distributed_c10d.Work"

no_torch_function = torch._C.DisableTorchFunction
"""A context in which no `TorchFunctionMode` and no `__torch_function__` sees a call."""


def unprofiled(start: Callable[..., Work], *args: Any) -> Work:
    """Start communication that may outlast a profile. When it ended, it would write to the freed profile."""
    if not torch._C._autograd._profiler_enabled():
        return start(*args)
    torch._C._autograd._enable_record_function(False)
    try:
        return start(*args)
    finally:
        torch._C._autograd._enable_record_function(True)


def private_gloo(store: Any, rank: int, size: int, timeout: Any) -> Any:
    """A gloo backend that torch does not list, so `is_initialized` and `destroy_process_group` miss it."""
    return torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, timeout)


def extension_device_type() -> str:
    """The name under which an out-of-tree accelerator has registered itself."""
    return torch._C._get_privateuse1_backend_name()

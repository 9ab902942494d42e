"""torch's global and per-thread settings, read on a leader and applied on its followers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import starmap
from operator import call
from typing import Any, NamedTuple

import torch

from globalmode._torch import backward

_C: Any = torch._C
_SDP = ("flash", "mem_efficient", "math", "cudnn")
_SAME_NAME = """cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled mkldnn_deterministic
    sdp_priority_order math_sdp_allow_fp16_bf16_reduction cublas_allow_fp16_accumulation"""


def _spread(setter: Callable[..., None]) -> Callable[[Any], None]:
    return lambda value: setter(*value) if isinstance(value, tuple) else setter(value)


_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *((getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")) for name in _SDP),
    *((getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")) for name in _SAME_NAME.split()),
    *(
        (getattr(_C, f"_get_{name}"), _spread(getattr(_C, f"_set_{name}")))
        for name in (f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16"))
    ),
    (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        _spread(torch.set_anomaly_enabled),
    ),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda mode: _C._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
]
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
_GETTERS = [getter for getter, _ in _FLAGS]


class Settings(NamedTuple):
    has_grad: bool
    is_inference: bool
    in_backward: bool
    excluded_keys: int
    """Dispatch keys. They say whether autocast is on, and whether this is below autograd."""
    autocast: tuple[bool, torch.dtype, torch.dtype]
    """Whether any `autocast` block is open, and its dtypes on the CPU and on CUDA."""
    flags: list[Any]
    precisions: list[str]


def current() -> Settings:
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    return Settings(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        backward.in_backward(),
        _C._dispatch_tls_local_exclude_set().raw_repr(),
        (depth > 0, torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")),
        list(map(call, _GETTERS)),
        list(starmap(_C._get_fp32_precision_getter, _PRECISIONS)),
    )


def adopt(new: Settings, old: Settings) -> None:
    """Change what lasts. `keys_of` and the grad mode are for each command to set."""
    backward.follows_backward = new.in_backward
    if new.autocast != old.autocast:
        torch.clear_autocast_cache()
        torch.set_autocast_dtype("cpu", new.autocast[1])
        torch.set_autocast_dtype("cuda", new.autocast[2])
    for (_, put), value, before in zip(_FLAGS, new.flags, old.flags):
        if value != before:
            put(value)
    if new.precisions != old.precisions:  # torch raises if its older switches disagree with the newer ones.
        _C._set_cublas_allow_tf32(new.precisions[0] == "tf32")
        _C._set_cudnn_allow_tf32(new.precisions[1] == "tf32")
        for pair, precision in zip(_PRECISIONS, new.precisions):
            _C._set_fp32_precision_setter(*pair, precision)


def keys_of(settings: Settings) -> AbstractContextManager[None]:
    include = _C._dispatch_tls_local_include_set()
    return _C._ForceDispatchKeyGuard(include, _excluded(settings.excluded_keys))  # type: ignore[no-any-return]


@lru_cache(maxsize=64)
def _excluded(raw: int) -> Any:
    """torch wants to have taken a snapshot before it calls `__torch_dispatch__`, and here it has not."""
    return _C.DispatchKeySet.from_raw_repr(raw).remove(torch.DispatchKey.PythonTLSSnapshot)

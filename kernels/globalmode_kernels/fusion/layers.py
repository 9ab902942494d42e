"""Recognising the layers and functions that the kernels can stand in for.

This is asked again at every call, so a hook, an adapter or a patch has its effect whenever it was added.
"""

import os
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from globalmode._torch.fusion import CONVOLVE, calls_only_forward
from globalmode._torch.traceable import is_hooked
from globalmode_kernels.fusion.source import by_code, definition_of

_TORCH = os.path.dirname(torch.__file__) + os.sep

FINGERPRINTS = {
    "f29efee577fa9fa7": "layer_norm",  # FP32LayerNorm.forward
    "d11b833ca92cb937": "rms_norm",  # RMSNorm.forward
    "eeb5f4799020f36a": "rotary",  # embeddings.apply_rotary_emb
    "c194619613f6f7f0": "rotary_per_pair",  # apply_rotary_emb within WanAttnProcessor
    "9469741c3e9085b3": "ddim",  # DDIMScheduler.step
    "9c25ffb48278d088": "ddim_variance",  # DDIMScheduler._get_variance
    "84bdd880036e7601": "euler",  # EulerDiscreteScheduler.step
    "d127cc1621d45402": "flow_match",  # FlowMatchEulerDiscreteScheduler.step
}
"""Functions of diffusers 0.43 whose meaning is known. One whose source differs is called as it is."""


def is_torchs(function: Any) -> bool:
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(_TORCH)
    return isinstance(function, BuiltinFunctionType)


def _unpatched(function: Any) -> Any:
    """The function, unless someone had replaced it before this module was imported."""
    return function if is_torchs(function) else None


class _Layer(NamedTuple):
    kind: str
    forward: Any
    functional_name: str
    functional: Any


_LAYERS: dict[type, _Layer] = {
    cls: _Layer(kind, _unpatched(vars(cls)["forward"]), name, _unpatched(getattr(F, name)))
    for cls, kind, name in [
        (nn.Linear, "linear", "linear"),
        (nn.Conv1d, "conv", "conv1d"),
        (nn.Conv2d, "conv", "conv2d"),
        (nn.Conv3d, "conv", "conv3d"),
        (nn.GroupNorm, "group_norm", "group_norm"),
        (nn.LayerNorm, "layer_norm", "layer_norm"),
        (nn.RMSNorm, "rms_norm", "rms_norm"),
        (nn.SiLU, "silu", "silu"),
        (nn.GELU, "gelu", "gelu"),
        (nn.Dropout, "dropout", "dropout"),
    ]
}
LINEAR, DROPOUT = _LAYERS[nn.Linear], _LAYERS[nn.Dropout]
_CONVOLVES = {cls: _unpatched(getattr(cls, CONVOLVE)) for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d)}
_FUNCTIONS = {
    id(function): kind
    for function, kind in [(F.silu, "silu"), (F.gelu, "gelu"), (torch.cat, "cat"), (torch.concat, "cat")]
    if is_torchs(function)
}
ATTENTION = F.scaled_dot_product_attention
_QUIET_FUNCTIONS = frozenset(map(id, [len, isinstance, hasattr, torch.chunk, torch.cat]))
QUIET_METHODS = frozenset(
    "view reshape flatten unflatten transpose permute squeeze unsqueeze expand chunk split unbind "  # noqa: SIM905
    "contiguous size dim float to type_as".split()
)


def kind_of(callee: Any) -> str | None:
    """What calling this would compute just now, if that is known."""
    cls = type(callee)
    if cls is BuiltinFunctionType:
        return _FUNCTIONS.get(id(callee))
    if cls in _LAYERS:
        kind, forward, name, functional = _LAYERS[cls]
        if cls.forward is not forward or getattr(F, name) is not functional:
            return None
        if kind == "conv" and (CONVOLVE in callee.__dict__ or getattr(cls, CONVOLVE) is not _CONVOLVES[cls]):
            return None
        return kind if calls_only_forward(callee) else None
    if isinstance(callee, nn.Module):
        return kind_of_function(cls.forward) if calls_only_forward(callee) else None
    return _FUNCTIONS.get(id(callee)) or kind_of_function(callee)


def kind_of_function(function: Any) -> str | None:
    return _by_fingerprint(function) if type(function) is FunctionType else None


@by_code
def _by_fingerprint(function: FunctionType) -> str | None:
    # Only a library that has such functions is worth parsing in the middle of a call.
    is_diffusers = str(function.__module__).startswith("diffusers.")
    definition = definition_of(function.__code__) if is_diffusers else None
    return None if definition is None else FINGERPRINTS.get(definition.fingerprint())


def is_quiet(callee: Any) -> bool:
    """Whether calling this is known to write to no tensor, and to switch no mode."""
    cls = type(callee)
    if cls in _LAYERS:
        return kind_of(callee) is not None and not callee.__dict__.get("inplace")
    if (cls is BuiltinFunctionType or cls is MethodType) and isinstance(callee.__self__, torch.Tensor):
        return callee.__name__ in QUIET_METHODS
    return id(callee) in _QUIET_FUNCTIONS


def resemblance(module: nn.Module) -> tuple[str, str] | None:
    """For a layer that `kind_of` does not know: what it would be taken for, and why it is not."""
    if isinstance(inner := getattr(module, "base_layer", None), nn.Module) and (kind := kind_of(inner)):
        return kind, "an adapter wraps it"
    layer = next((_LAYERS[cls] for cls in type(module).__mro__ if cls in _LAYERS), None)
    kind = layer.kind if layer else kind_of_function(getattr(type(module), "forward", None))
    if kind is None:
        return None
    if "forward" in vars(module):
        return kind, "its forward has been replaced, as offloading does"
    if is_hooked(module):
        return kind, "it has hooks"
    if type(module) not in _LAYERS:
        return kind, f"{type(module).__name__} is a subclass, and may compute something else"
    return kind, "it has been compiled or patched"

"""Saving placed or sharded weights without leaving copies of them on every rank.

safetensors reads through raw pointers. Whoever holds one may write through it at any time, so every rank
would have to keep the whole tensor for as long as it lives. But a saver only reads.
"""

import sys
from collections.abc import Iterator
from functools import cache, wraps
from types import FrameType
from typing import Any

from torch import Tensor, nn

from globalmode import _torch
from globalmode.dispatch.placed_weights import saves_memory
from globalmode.engine import commands
from globalmode.engine.commands import Access
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_stored, storage_key

_LOANS = "<globalmode: lent memory>"
_LIBRARIES = ("diffusers", "transformers", "peft", "huggingface_hub")


def memory_of(tensor: GlobalTensor) -> Tensor:
    """The whole value as a plain tensor, whose memory lasts for as long as the caller may use it."""
    frames = list(_frames_of_savers()) if saves_memory(tensor) else []
    if not frames:
        if is_stored(tensor):
            commands.report(fallback="a raw pointer to a sharded weight")
        return commands.read(tensor, Access.MEMORY)
    # A frame's extra variables are freed with it. While one loan lasts, later ones have the same address.
    whole = commands.read(tensor, Access.SAVED)
    frames[-1].f_locals.setdefault(_LOANS, []).append(whole)
    return whole


@cache
def serve_save_pretrained() -> None:
    """Give `save_pretrained` plain weights in host memory. It goes on to read them on the first rank only."""
    original = nn.Module.state_dict

    @wraps(original)
    def state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = original(module, *args, **kwargs)
        if args or kwargs.get("destination") is not None:  # a child's part
            return state
        if any(frame.f_code.co_name == "save_pretrained" for frame in _frames_of_savers()):
            _gather_into_host(state)
        return state

    nn.Module.state_dict = state_dict  # type: ignore[assignment,method-assign]


def _gather_into_host(state: dict[str, Any]) -> None:
    wholes: dict[Any, Tensor] = {}
    with _torch.no_torch_function():
        for name, tensor in list(state.items()):
            if isinstance(tensor, GlobalTensor) and saves_memory(tensor):
                key = (
                    storage_key(tensor),
                    tensor.storage_offset(),
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                )
                if key not in wholes:  # Tied weights stay tied.
                    wholes[key] = commands.read(tensor, Access.COPY).cpu()
                state[name] = wholes[key]


def _frames_of_savers() -> Iterator[FrameType]:
    """This thread's running calls of safetensors and of `save_pretrained`, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "safetensors" or (package in _LIBRARIES and frame.f_code.co_name == "save_pretrained"):
            yield frame
        frame = frame.f_back

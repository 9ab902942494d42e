"""Having the compiler see a global tensor as its whole, and a block as nothing but its devices."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from globalmode import _torch
from globalmode._torch import compiler
from globalmode.comm import world
from globalmode.dispatch import GlobalTensor
from globalmode.dispatch.torch_dispatch import torch_dispatch
from globalmode.dispatch.torch_function import torch_function
from globalmode.engine import commands
from globalmode.mode import context, moves, sources
from globalmode.mode.block import DISABLED, Block
from globalmode.paths import PACKAGE
from globalmode.programs import hook
from globalmode.tensor import strides
from globalmode.tensor.metadata import spec_of

# Code that has to see real tensors: a call into it breaks the graph. The rest is written to be traced.
_NOT_TRACED = """
    _torch arguments.py boxing cache.py comm compiling convert dispatch dtensor.py engine function_traits.py
    layouts mode programs rules tensor
"""
_TRACED = ["hook.py", "traceable.py"]
_ENTRIES = (torch_function, torch_dispatch, context.Mode.__torch_function__, hook.ModuleCalls.__get__)


def install() -> None:
    """Called once, when globalmode is in use and the compiler has been imported."""
    try:
        compiler.hide_from_compiler(_untraced_paths(), _ENTRIES)
        compiler.compile_as_plain(GlobalTensor, _stand_in, _plain_copy)
        compiler.compile_mode_as(context.Mode, _call, sources.LOCAL.keys() | moves.HANDLERS.keys())
        compiler.intercept_backends(context.Mode, _compile)
    except (AttributeError, ImportError) as error:  # optimizers import the compiler too, and must still work
        warnings.warn(
            f"torch.compile cannot be used with globalmode on torch {torch.__version__} ({error}). "
            "Remove the call, or set TORCH_COMPILE_DISABLE=1.",
            stacklevel=1,
        )


def _untraced_paths() -> list[str]:
    paths = [os.path.join(PACKAGE, name) for name in _NOT_TRACED.split()]
    folders = [path for path in paths if os.path.isdir(path)]
    files = [os.path.join(f, name) for f in folders for name in os.listdir(f) if name not in _TRACED]
    return files + [path for path in paths if path not in folders]


def _stand_in(tensor: GlobalTensor) -> Tensor:
    spec, offset = spec_of(tensor), int(tensor.storage_offset())
    memory = torch.empty(offset + strides.span(spec.shape, spec.stride), dtype=spec.dtype, device="meta")
    return _torch.set_bits(memory.as_strided(spec.shape, spec.stride, offset).detach(), spec.bits)


def _plain_copy(tensor: GlobalTensor) -> Tensor:
    with _torch.unseen():
        return commands.read(tensor).detach().clone()


def _call(mode: context.Mode, func: Any, args: Any, kwargs: dict[str, Any]) -> list[compiler.TracedCall]:
    """What a factory or a move comes to in the block, layouts aside. Traced values are opaque here."""
    if func in sources.LOCAL:
        if kwargs.get("device") is not None:
            return [(func, args, kwargs | {"device": moves.own_device(kwargs["device"])})]
        device = sources.moved_to(mode.block, func, args, kwargs) if func in sources.FACTORIES else None
        is_moved = device is not None and device.type != "cpu"
        return [(func, args, kwargs), *([(Tensor.to, (device,), {})] if is_moved else [])]
    if func is Tensor.cuda:
        options = dict(zip(("device", "non_blocking"), args[1:])) | kwargs
        return [(Tensor.to, args[:1], options | {"device": world.local_device("cuda")})]
    if func is Tensor.to:
        _, rest, kwargs = moves.with_own_device(args[1:], kwargs)
        return [(func, (args[0], *rest), kwargs)]
    return [(func, args, kwargs)]


def _compile(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    backend: Callable[..., Any],
    mode: context.Mode | None,
    guard: Callable[[str], None],
) -> Callable[..., Any]:
    """Stands in front of every backend. A graph in which nothing is or becomes global goes straight to it."""
    from globalmode.compiling import graphs, markers

    block = DISABLED if mode is None else _guarded(mode.block, guard)
    held = (*inputs, *graph.parameters(), *graph.buffers())
    if markers.insert(graph, block) or any(isinstance(value, GlobalTensor) for value in held):
        return graphs.Captured(graph, backend, is_in_block=block.is_enabled)
    compiled = backend(graph, inputs)
    if mode is None:
        return compiled  # type: ignore[no-any-return]

    def unseen(*args: Any) -> Any:
        with _torch.no_torch_function():
            return compiled(*args)

    return unseen


def _guarded(block: Block, guard: Callable[[str], None]) -> Block:
    """Have the compiler start over under a block for which the graph would come out differently."""
    for name in "is_enabled", "splits", "moves":
        guard(f"block.{name}")
    if block.moves:
        guard("block.placement.type")
    return block

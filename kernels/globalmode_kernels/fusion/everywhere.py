"""Fusing every diffusers model of a process, as `globalmode run --fuse` does."""

import sys

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

import globalmode as gm
from globalmode_kernels.fusion.models import where_kernels_run

_watcher: RemovableHandle | None = None
_is_fused = False


def fuse_all() -> None:
    """From now on every diffusers model runs the kernels, whenever it was or will be built.

    Diffusers is not imported for this: a script may set its environment variables first, or never use it.
    """
    global _watcher
    if "diffusers.models.resnet" in sys.modules:
        _fuse_classes()
    elif _watcher is None:
        # Unlike a forward hook, this one costs nothing while a model runs.
        _watcher = register_module_module_registration_hook(_on_new_submodule)


def unfuse_all() -> None:
    """Undo `fuse_all`. Models that were passed to `fuse` stay fused."""
    global _watcher, _is_fused
    if _watcher is not None:
        _watcher.remove()
        _watcher = None
    if _is_fused:
        from globalmode_kernels.fusion import blocks

        for stock, forward in blocks.STOCK_FORWARDS.items():
            stock.forward = forward
        _is_fused = False


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not _is_fused and any(type(module).__module__.startswith("diffusers.") for module in (parent, child)):
        _fuse_classes()


def _fuse_classes() -> None:
    global _is_fused
    if _is_fused:
        return
    _is_fused = True
    from globalmode_kernels.fusion import blocks

    for stock, fused in blocks.FUSED.items():
        stock.forward = fused.forward
    if gm.rank() == 0:
        message = "fused group_norm_silu and geglu into diffusers' ResNet blocks and feed-forwards"
        print(f"globalmode: {message}{where_kernels_run()}", file=sys.stderr)

"""Fusing every diffusers model of a process, as `globalmode run --fuse` does."""

import gc
import sys

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

import globalmode as gm
from globalmode._torch.fusion import with_child
from globalmode_kernels.fusion import calls
from globalmode_kernels.fusion.findings import examine
from globalmode_kernels.fusion.models import where_kernels_run
from globalmode_kernels.fusion.patches import Patch, patched

_watcher: RemovableHandle | None = None
_patches: set[Patch | None] = set()
_is_announced = False


def fuse_all() -> None:
    """From now on every diffusers model runs the kernels, whenever it was or will be built.

    Diffusers is not imported for this: a script may set its environment variables first, or never use it.
    """
    global _watcher
    if _watcher is not None:
        return
    # Unlike a forward hook, this one costs nothing while a model runs.
    _watcher = register_module_module_registration_hook(_on_new_submodule)
    calls.is_everywhere = True
    if "diffusers" in sys.modules:
        for found in gc.get_objects():
            if issubclass(type(found), nn.Module) and _is_diffusers(found):
                _fuse_code_of(found)


def unfuse_all() -> None:
    """Undo `fuse_all`. Models that were passed to `fuse` stay fused."""
    global _watcher, _is_announced
    if _watcher is not None:
        _watcher.remove()
    _watcher, _is_announced, calls.is_everywhere = None, False, False
    _patches.clear()


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module is complete when it gets a parent. The outermost never gets one, so parents are read too."""
    if child is not None and _is_diffusers(child):
        _fuse_code_of(child)
    if _is_diffusers(parent):
        _fuse_code_of(with_child(parent, name, child))


def _is_diffusers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("diffusers.")


def _fuse_code_of(module: nn.Module) -> None:
    global _is_announced
    findings = examine(module)
    _patches.update(patched(method, sites) for method, sites in findings.sites.items())
    if findings.fused and not _is_announced and gm.rank() == 0:
        _is_announced = True
        message = "fused group_norm_silu and geglu, among other kernels, into diffusers' models"
        print(f"globalmode: {message}{where_kernels_run()}", file=sys.stderr)

"""Fusing one pipeline or module, and undoing it."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from globalmode_kernels.runtime.drivers import can_launch


@dataclass(eq=False, repr=False)
class Fusion:
    """What `fuse` did. As a context manager, it undoes that on leaving."""

    fused: dict[str, str] = field(default_factory=dict)
    """The kernel that now serves each module, by the module's name."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each module that might have been fused was not."""
    _changed: list[tuple[nn.Module, type[nn.Module]]] = field(default_factory=list)

    def undo(self) -> None:
        """Restore the modules that this call changed."""
        while self._changed:
            module, stock = self._changed.pop()
            module.__class__ = stock

    def __enter__(self) -> "Fusion":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        counts = " and ".join(f"{n} {kernel}" for kernel, n in Counter(self.fused.values()).most_common())
        lines = [f"fused {counts}{where_kernels_run()}" if counts else "fused nothing"]
        for reason, count in Counter(self.skipped.values()).items():
            first = next(name for name, why in self.skipped.items() if why == reason)
            lines.append(f"skipped {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        return "\n".join(lines)


def fuse(target: Any) -> Fusion:
    """Swap `group_norm_silu` and `geglu` into the ResNet blocks and feed-forwards of a pipeline or module.

    This works in place. Parameters, submodules and `state_dict` stay as they are.
    """
    report = Fusion()
    for name, module, stock, fused in _blocks(target):
        obstacles = {_joined(name, part): why for part, why in fused.obstacles(module).items()}
        if type(module) not in (stock, fused):
            obstacles = {name: f"{type(module).__name__} is a subclass, and may compute something else"}
        elif "forward" in vars(module) and type(module) is stock:
            obstacles = {name: "its forward has been replaced, as offloading does; fuse before that"}
        report.fused |= {part: fused.kernel for part, why in obstacles.items() if why is None}
        report.skipped |= {part: why for part, why in obstacles.items() if why is not None}
        if None in obstacles.values() and type(module) is stock:
            module.__class__ = fused
            report._changed.append((module, stock))
    return report


def unfuse(target: Any) -> None:
    """Restore every block of a pipeline or module that `fuse` changed."""
    for _, module, stock, fused in _blocks(target):
        if type(module) is fused:
            module.__class__ = stock


def where_kernels_run() -> str:
    return "" if can_launch() else " (as PyTorch references: the CUDA kernels need an NVIDIA GPU and CuPy)"


def _blocks(target: Any) -> Iterator[tuple[str, nn.Module, type[nn.Module], Any]]:
    """Each block in the target, with its name, its class in diffusers and the fused form of that."""
    if isinstance(target, nn.Module):
        root = {"": target}
    elif isinstance(getattr(target, "components", None), dict):
        root = {name: part for name, part in target.components.items() if isinstance(part, nn.Module)}
    else:
        raise TypeError(
            f"fusing takes a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}."
        )
    if "diffusers" not in sys.modules:
        return
    from globalmode_kernels.fusion.blocks import FUSED

    seen: set[nn.Module] = set()
    for prefix, part in root.items():
        for name, module in part.named_modules(seen, prefix):
            for stock, fused in FUSED.items():
                if isinstance(module, stock):
                    yield name, module, stock, fused


def _joined(prefix: str, name: str) -> str:
    return ".".join(filter(None, (prefix, name)))

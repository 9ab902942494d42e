"""Fusing one pipeline or module, and undoing it."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from globalmode_kernels.fusion.calls import MARK
from globalmode_kernels.fusion.findings import Findings, examine
from globalmode_kernels.fusion.patches import patched
from globalmode_kernels.runtime.drivers import can_launch


@dataclass(eq=False, repr=False)
class Fusion:
    """What `fuse` did. As a context manager, it undoes that on leaving."""

    fused: dict[str, str] = field(default_factory=dict)
    """The kernel at each place, by the name of a module there. A name's second use ends in `#2`."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each module that might have been fused was not."""
    _changed: list[Any] = field(default_factory=list)

    def undo(self) -> None:
        """Restore the modules that this call was the first to fuse."""
        while self._changed:
            vars(self._changed.pop()).pop(MARK, None)

    def __enter__(self) -> "Fusion":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        counts = [f"{n} {kernel}" for kernel, n in Counter(self.fused.values()).most_common()]
        listed = " and ".join(filter(None, [", ".join(counts[:-1]), *counts[-1:]]))
        lines = [f"fused {listed}{where_kernels_run()}" if counts else "fused nothing"]
        for reason, count in Counter(self.skipped.values()).items():
            first = next(name for name, why in self.skipped.items() if why == reason) or "the module itself"
            lines.append(f"skipped {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        return "\n".join(lines)

    def _add(self, findings: Findings, names: dict[int, str], owner: str) -> None:
        for part, kernel in findings.fused:
            name = key = names.get(id(part), owner)
            uses = 1
            while key in self.fused:
                key = f"{name}#{(uses := uses + 1)}"
            self.fused[key] = kernel
        self.skipped |= {names.get(id(part), owner): reason for part, reason in findings.skipped}


def fuse(target: Any) -> Fusion:
    """Use the kernels in a pipeline or module, wherever its own code has the ops that one of them does.

    This works in place. Classes, parameters, submodules and `state_dict` stay as they are.
    """
    report, groups = Fusion(), _owners(target)
    names = {id(owner): name for group in groups for name, owner in group}
    if not isinstance(target, nn.Module) and hasattr(target, "scheduler"):
        names[id(target.scheduler)] = "scheduler"
    for group in groups:
        examined = [(name, owner, examine(owner)) for name, owner in group]
        # A pipeline is rewritten whatever its scheduler, which may be swapped. A model needs a kernel.
        is_served = any(found.fused or not isinstance(owner, nn.Module) for _, owner, found in examined)
        for name, owner, findings in examined:
            report._add(findings, names, name)
            if is_served and findings.sites:
                report._changed += [owner] * (MARK not in vars(owner))
                vars(owner)[MARK] = tuple(patched(method, sites) for method, sites in findings.sites.items())
    return report


def unfuse(target: Any) -> None:
    """Restore every part of a pipeline or module that `fuse` changed."""
    for _, owner in itertools.chain(*_owners(target)):
        vars(owner).pop(MARK, None)


def where_kernels_run() -> str:
    return "" if can_launch() else " (as PyTorch references: the CUDA kernels need an NVIDIA GPU and CuPy)"


def _owners(target: Any) -> list[list[tuple[str, Any]]]:
    """The named modules of each model in the target. A pipeline comes first, in a list of its own."""
    if isinstance(target, nn.Module):
        return [list(target.named_modules())]
    if not isinstance(getattr(target, "components", None), dict):
        raise TypeError(
            f"fusing takes a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}."
        )
    seen: set[nn.Module] = set()
    roots = {name: part for name, part in target.components.items() if isinstance(part, nn.Module)}
    return [[("", target)], *(list(root.named_modules(seen, name)) for name, root in roots.items())]

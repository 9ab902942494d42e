"""Finding the tensors of what `to_global` is given: containers, modules and diffusers pipelines."""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import swapping
from globalmode.containers import named_leaves
from globalmode.dispatch import GlobalTensor
from globalmode.tensor.spec import can_be_global

_PIPELINES = ("DiffusionPipeline", "ModularPipeline")


@dataclass
class Item:
    """One tensor, under all the names that it has in the value."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)
    slots: list[tuple[Any, str]] = field(default_factory=list)
    """Where modules hold it."""

    @property
    def kind(self) -> str:
        if isinstance(self.tensor, GlobalTensor):
            return "global"
        if self.slots and swapping.has_own_dispatch(type(self.tensor)):  # quantized, say
            return "not dense"
        if self.tensor.is_meta and not swapping.has_own_function(type(self.tensor)):
            return "meta"
        return "plain" if can_be_global(self.tensor) else "not dense"

    @property
    def is_modules_leaf(self) -> bool:
        return bool(self.slots) and self.tensor.is_leaf


def collect(value: object) -> tuple[list[Item], dict[str, nn.Module]]:
    """The tensors in the order of their names, which is the same on all ranks, and the modules by name."""
    found: list[tuple[str, Tensor, Any]] = []
    modules: dict[str, nn.Module] = {}
    for path, leaf in _leaves(value, "value"):
        if isinstance(leaf, Tensor):
            found.append((path, leaf, None))
        elif isinstance(leaf, nn.Module):
            modules.update(leaf.named_modules(prefix=path, remove_duplicate=False))
        elif leaf is value:
            _refuse(value)
        elif held := _attributes(leaf, nn.Module):
            warnings.warn(
                f"to_global() does not look inside {path}, of type {type(leaf).__name__}. "
                f"Pass {path}.{held[0]}.",
                stacklevel=3,
            )
    for path, module in modules.items():
        for table in _torch.own_tensors(module):
            found += [(f"{path}.{name}", t, (table, name)) for name, t in table.items() if t is not None]
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    items: dict[int, Item] = {}
    for name, tensor, slot in sorted(found, key=lambda entry: entry[0]):
        if isinstance(tensor, dtensor):
            raise TypeError(f"to_global() cannot take {name}, a DTensor. Use gm.from_dtensor() for it.")
        item = items.setdefault(id(tensor), Item(tensor))
        item.names.append(name)
        if slot is not None:
            item.slots.append(slot)
    return list(items.values()), modules


def _leaves(value: object, path: str) -> Iterator[tuple[str, Any]]:
    leaf: Any
    for name, leaf in named_leaves(value, path):
        if any(cls.__name__ in _PIPELINES for cls in type(leaf).__mro__):
            yield from ((f"{name}.{key}", part) for key, part in leaf.components.items())
        else:
            yield name, leaf


def _attributes(value: object, kind: Any) -> list[str]:
    return [name for name, part in getattr(value, "__dict__", {}).items() if isinstance(part, kind)]


def _refuse(value: object) -> None:
    """Returning another object as it is would look like success. A scalar or a text hides no tensor."""
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return
    held = _attributes(value, nn.Module | Tensor)
    if isinstance(value, np.ndarray):
        advice = " Pass torch.from_numpy(value)."
    else:
        advice = f" Pass what it holds: {', '.join(f'value.{name}' for name in held[:4])}." if held else ""
    raise TypeError(
        f"to_global() cannot convert a value of type {type(value).__name__}. It takes a tensor, a module, a "
        f"diffusers pipeline, or lists, tuples, dicts and dataclasses of those.{advice}"
    )

"""Applying a function to the tensors in nested containers."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each tensor replaced. Containers keep their types; one with no change is not copied."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    # Hugging Face's outputs are both, and keep their fields and items in step.
    if isinstance(value, MutableMapping):
        entries, store = dict(value.items()), type(value).__setitem__
    elif is_dataclass:
        entries = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        store = object.__setattr__
    else:
        return value
    changed = {key: new for key, old in entries.items() if (new := map_tensors(function, old)) is not old}
    if not changed:
        return value
    result = copy.copy(value)
    for key, new in changed.items():
        store(result, key, new)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found

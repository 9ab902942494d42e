"""Applying a function to the tensors in nested containers."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, MutableMapping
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
    changed = {
        key: new for key, old in _entries(value) or () if (new := map_tensors(function, old)) is not old
    }
    if not changed:
        return value
    result = copy.copy(value)
    # Hugging Face's outputs are mappings and dataclasses both, and setting an item sets its field too.
    store = type(value).__setitem__ if isinstance(value, MutableMapping) else object.__setattr__
    for key, new in changed.items():
        store(result, key, new)
    return result


def leaves(value: Any) -> list[Any]:
    """All that nested containers hold, in the order in which `map_tensors` goes."""
    entries = enumerate(value) if isinstance(value, list | tuple) else _entries(value)
    return [value] if entries is None else [leaf for _, item in entries for leaf in leaves(item)]


def named_leaves(value: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf with its path, in an order that equal containers share however they were filled.

    >>> named_leaves({"b": [1], "a": 2})
    [("['a']", 2), ("['b'][0]", 1)]
    """
    if isinstance(value, list | tuple):
        entries: Any = [(str(index), item) for index, item in enumerate(value)]
    elif (found := _entries(value)) is None:
        return [(path, value)]
    else:
        unnamed = itertools.count()
        entries = [(_name(key) or f"key {next(unnamed)}", item) for key, item in found]
        entries.sort(key=lambda entry: entry[0])
    return [leaf for name, item in entries for leaf in named_leaves(item, f"{path}[{name}]")]


def _name(key: Any) -> str | None:
    """A key in words that are the same in every process. A tensor or a bare object has none."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, tuple | frozenset):
        parts = list(map(_name, key))
        names = list(filter(None, parts))
        return None if None in parts else f"({', '.join(names if isinstance(key, tuple) else sorted(names))})"
    if isinstance(key, torch.Tensor | torch.nn.Module):
        return None
    return None if " at 0x" in (text := repr(key)) else text


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _entries(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if value is None or isinstance(value, torch.Tensor | int | float | str):
        return None
    if isinstance(value, MutableMapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None

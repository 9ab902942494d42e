"""Keys for the engine's caches: all that a decision about a call may rest on, and no tensor's values.

Calls that differ must get keys that differ, though `True == 1 == 1.0` and a key is flat. So only an int
stands for itself, floats and bools are spelled out, and a string or a sequence starts with its type.
"""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter
from torch.nn.functional import scaled_dot_product_attention

from globalmode._torch import TRANSFORMED, call_context, kernel_choices
from globalmode.arguments import Args, Kwargs
from globalmode.function_traits import Traits
from globalmode.tensor.global_tensor import GLOBAL_CLASSES
from globalmode.tensor.metadata import is_foreign
from globalmode.tensor.plain_marks import MARK

UNKNOWN = "?"
"""In a key, this stands for an argument that the key does not pin down."""

_ATOMS = frozenset([type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout])
_ONLY_INTS = {int}
_NO_KWARGS: Kwargs = {}


class Call:
    """A call of a torch function, taken apart in one pass over its arguments, since this is the hot path."""

    __slots__ = (
        "key",
        "named_pieces",
        "numbers",
        "pieces",
        "stamps",
        "tensors",
        "traits",
        "uncompared",
    )

    def __init__(self, func: Any, traits: Traits, args: Args, kwargs: Kwargs) -> None:
        self.traits = traits
        self.tensors: list[Tensor] = []
        self.stamps: list[int] = []  # of the global tensors
        self.uncompared: list[Tensor] = []  # the plain tensors that the ranks have yet to compare
        self.numbers: list[Any] = []  # host data that the key leaves out
        key = [func, is_grad_enabled(), call_context()]
        if func is scaled_dot_product_attention and key[2] is not TRANSFORMED:
            key[2] = key[2], kernel_choices()
        self.pieces = self._scan(args, key)  # the arguments, with pieces in place of global tensors
        self.named_pieces = _NO_KWARGS
        if kwargs:
            key += (dict, *kwargs, dict)
            self.named_pieces = dict(zip(kwargs, self._scan(kwargs.values(), key)))
        self.key = tuple(key)

    @property
    def has_grad(self) -> bool:
        return bool(self.key[1])

    @property
    def is_transformed(self) -> bool:
        return self.key[2] is TRANSFORMED

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The part of the key that describes the arguments."""
        return self.key[3:]

    @property
    def is_pinned_down(self) -> bool:
        """Whether every call with this key does the same."""
        return not any(entry is UNKNOWN for entry in self.arguments)

    def _scan(self, values: Iterable[Any], key: list[Any]) -> list[Any]:
        pieces = []
        for value in values:
            kind = type(value)
            if kind in GLOBAL_CLASSES:
                shard = value._shard
                key.append(shard.view or shard.spec if self.traits.is_chain else shard.spec)
                self.tensors.append(value)
                self.stamps.append(shard.stamp)
                value = shard.piece
                if value is None:
                    key.append(UNKNOWN)
            elif kind is int or kind is float:
                if self.traits.any_number:
                    key.append(number_key(value))
                    self.numbers.append(value)
                else:
                    key.append(value if kind is int else repr(value))
            elif kind in _ATOMS:
                key.append(value)
            elif kind is Parameter or isinstance(value, Tensor):
                self.tensors.append(value)
                if kind is not Parameter and kind is not Tensor and is_foreign(value):
                    self.uncompared.append(value)
                    continue
                try:
                    mark = getattr(value.untyped_storage(), MARK, ())
                    shape, stride = value.shape, value.stride()
                    if mark is not True and (value.storage_offset(), shape, stride) not in mark:
                        self.uncompared.append(value)
                    key.append((value.dtype, shape, stride, value.device))
                except (RuntimeError, ValueError):  # sparse, lazy, or wrapped by torch.func
                    key.append(UNKNOWN)
            elif kind is tuple or kind is list or kind is torch.Size:
                key += (kind, len(value))
                value = kind(self._scan(value, key))
            elif kind is bool:
                key.append("True" if value else "False")
            elif kind is slice:
                key.append(slice)
                self._scan((value.start, value.stop, value.step), key)
            elif kind is str:
                key += (str, value)
            else:
                key.append(UNKNOWN)
                if isinstance(value, np.ndarray) and value.dtype != object:
                    self.numbers.append(f"an array with checksum {zlib.crc32(value.tobytes()):08x}")
                elif isinstance(value, np.generic | complex):
                    self.numbers.append(value)
            pieces.append(value)
        return pieces


def describe_into(key: list[Any], values: Iterable[Any], tensors: list[Tensor], any_number: bool) -> None:
    """Add an aten op's arguments to `key`, and collect the tensors among them."""
    for value in values:
        kind = type(value)
        if kind in GLOBAL_CLASSES:
            shard = value._shard
            key.append(shard.spec if shard.piece is not None else (shard.spec, shard.is_direct))
            tensors.append(value)
        elif kind is int or kind is float:
            key.append(number_key(value) if any_number else value if kind is int else repr(value))
        elif value is None:
            key.append(None)
        elif kind is list and set(map(type, value)) == _ONLY_INTS:
            key.append(tuple(value))
        elif kind is list or kind is tuple:
            key += (list, len(value))
            describe_into(key, value, tensors, any_number)
        elif isinstance(value, Tensor):
            is_dense = value.layout == torch.strided and not value.is_nested
            key.append((value.shape, value.stride(), value.dtype, value.device) if is_dense else value.layout)
            tensors.append(value)
        elif kind is bool or kind is complex:  # they may equal an int
            key.append(repr(value))
        else:
            key.append(kind if kind is torch.Generator else value)


def number_key(value: Any) -> Any:
    """The key of an elementwise op's scalar: its type, so that a changing value still hits the cache.

    Zero, infinities and NaN keep their value, since rules treat them differently.
    """
    if value == 0 or (type(value) is float and not math.isfinite(value)):
        return repr(value)
    return type(value)

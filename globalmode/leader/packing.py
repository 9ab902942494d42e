"""A command's arguments as data: a pickle in which tensors, ops and programs stand as references."""

import io
import operator
import pickle
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from types import BuiltinFunctionType, FunctionType, MethodWrapperType
from typing import Any, Protocol

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.comm import world
from globalmode.errors import GlobalModeError, Unsendable
from globalmode.leader import copies, freshness
from globalmode.leader.handles import Handles
from globalmode.leader.ops import Ops, is_builtin, pickled_by_value
from globalmode.programs.graph import Node, name_of
from globalmode.programs.replay.runner import Weights
from globalmode.tensor import replicas
from globalmode.tensor.global_tensor import GLOBAL_CLASSES, GlobalTensor
from globalmode.tensor.sharding import Sharding
from globalmode.tensor.spec import TensorSpec

GLOBAL, PLAIN, AGAIN, HELD, NAMED, DEVICE, GENERATOR, VALUE = range(8)

_DATA = frozenset([int, float, bool, str, bytes, complex, type(None), tuple, list, dict, slice, torch.dtype])
_HOMES = frozenset(["builtins", "torch", "numpy", "globalmode", "math", "_operator", "copyreg"])
"""The packages whose classes and functions a follower is sure to have."""


class Sender(Protocol):
    """What packing needs of the leader."""

    handles: Handles
    ops: Ops

    def share(self, number: int, make: Callable[..., Any], *args: Any) -> None:
        """Have each follower keep `make(*args)` under that number."""

    def refresh(self, tensor: GlobalTensor) -> None:
        """Pass on what the user has written into the tensor's memory."""


class Packer(pickle.Pickler):
    """For one command. It may send others first, with what this one refers to."""

    def __init__(self, sender: Sender, once: Mapping[int, Sharding | None], keeps_all: bool) -> None:
        """`once` has, by their ids, the plain tensors that followers are not to keep, each with its rows."""
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._sender, self._once, self._keeps_all = sender, once, keeps_all
        self._seen: dict[int, tuple[int, Tensor]] = {}
        self.outgoing = copies.Outgoing(sender.handles, sender.share)
        self.elements = 0

    def packed(self, value: Any) -> bytes:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unsendable from error
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _DATA:
            return None
        if issubclass(kind, Tensor):
            if id(value) in self._seen:
                return AGAIN, self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
            self.elements += value.numel()
            return self._global(value) if kind in GLOBAL_CLASSES else self._plain(value)
        if kind is Sharding or kind is TensorSpec:
            return VALUE, _pickled(value)
        if kind is torch.device:
            return DEVICE, value.type
        if kind is torch.memory_format:  # Pickle would look for it in any module that has imported torch.
            return NAMED, str(value).removeprefix("torch.")
        if kind is torch.Generator:
            return GENERATOR, value.device.type, value.get_state().numpy().tobytes()
        if kind is Weights:
            return self._weights(value)
        if hasattr(kind, "for_followers"):
            return HELD, self._shared(value)
        if _torch.is_op_or_packet(value):
            return self._op(value)
        if callable(value) and (name := _name_of(value)) is not None:
            return NAMED, name
        owner = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else kind
        if str(owner.__module__).partition(".")[0] in _HOMES:
            return None
        if self._keeps_all and callable(value):  # a user's backend for torch.compile
            return VALUE, pickled_by_value(value)
        raise Unsendable

    def reducer_override(self, value: Any) -> Any:
        """A node's function goes as it is, and so as a reference. Its name may mean nothing to a follower."""
        if type(value) is not Node:
            return NotImplemented
        return Node, tuple(getattr(value, name) for name in Node.__slots__[:-1])

    def _global(self, tensor: GlobalTensor) -> Any:
        number = self._sender.handles.number_of(replicas.identity_of(tensor))
        if number is None:
            raise GlobalModeError(f"the script {world.LOST_ROWS}")
        if replicas.storage_of(tensor) is not None:
            self._sender.refresh(tensor)
        return GLOBAL, number, tensor.requires_grad

    def _plain(self, tensor: Tensor) -> Any:
        keep = False if id(tensor) in self._once else self._keeps_all or None
        number, view = self.outgoing.add(tensor, keep=keep, rows=self._once.get(id(tensor)))
        return PLAIN, number, _pickled(view)

    def _op(self, op: Any) -> Any:
        overloads = _torch.overloads(op)
        if all(map(is_builtin, overloads)):
            return NAMED, f"ops.{op}"
        if len(overloads) > 1:
            raise Unsendable
        return HELD, self._sender.ops.number_of(overloads[0])

    def _shared(self, value: Any) -> int:
        """An object that each follower makes for itself. It is made again if one of its ops has changed."""
        sender = self._sender
        ops = [
            sender.ops.number_of(overload, only_imported=needs_more)
            for op, needs_more in getattr(value, "custom_ops", ())
            for overload in _torch.overloads(op)
        ]
        number = sender.handles.number_of(value, ops)
        if number is None:
            sender.share(number := sender.handles.new_number(), *value.for_followers())
            sender.handles.add(value, number, ops)
        return number

    def _weights(self, weights: Weights) -> Any:
        """Followers keep the list for as long as it holds. Looking at it costs less than listing it."""
        sender, handles = self._sender, self._sender.handles
        if any(type(tensor) in GLOBAL_CLASSES for tensor in weights):
            return None
        number = None if copies.is_verifying() else handles.number_of(weights, freshness.state_of(weights))
        if number is None:
            sender.share(number := handles.new_number(), Weights, list(weights))
            handles.add(weights, number, freshness.state_of(weights, looks_closer=False))
        return HELD, number


@lru_cache(maxsize=4096)
def _pickled(value: Any) -> bytes:
    return pickle.dumps(value)


_unpickled = lru_cache(maxsize=4096)(pickle.loads)


def _name_of(function: Any) -> str | None:
    if type(function) is MethodWrapperType and function.__name__ == "__get__":  # `x.T`
        return f"Tensor.{function.__self__.__name__}.__get__"  # type: ignore[attr-defined]
    return name_of(function)


@cache
def _named(name: str) -> Any:
    return operator.attrgetter(name)(torch)


class Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, held: Mapping[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._held = held
        self.tensors: list[Any] = []
        self.copies: set[int] = set()

    def persistent_load(self, reference: Any) -> Any:
        kind, key = reference[0], reference[1]
        if kind == GLOBAL:
            tensor: Tensor = replicas.with_identity(self._held[key])
            self.tensors.append(
                tensor.requires_grad_() if reference[2] and not tensor.is_inference() else tensor
            )
            return tensor
        if kind == PLAIN:
            view = _unpickled(reference[2])
            self.copies.add(key)
            self.tensors.append(copies.empty(view) if key is None else self._held[key].tensor(view))
            return self.tensors[-1]
        if kind == NAMED:
            return _named(key)
        if kind == HELD:
            return self._held[key]
        if kind == VALUE:
            return _unpickled(key)
        if kind == AGAIN:
            return self.tensors[key]
        if kind == DEVICE:
            return world.local_device(key)
        state = torch.frombuffer(bytearray(reference[2]), dtype=torch.uint8)
        return torch.Generator(world.local_device(key)).set_state(state)

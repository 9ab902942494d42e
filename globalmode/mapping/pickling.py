"""Items and results as bytes. Tensors and generators arrive on the receiver's own device of their type.

Checkpoints hold these pickles, so the `rebuild_` functions keep their names and their arguments.
"""

import functools
import io
import marshal
import operator
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from globalmode import _torch
from globalmode._torch import capture
from globalmode.comm import world
from globalmode.convert import gather
from globalmode.leader import ops
from globalmode.mapping import seeds
from globalmode.mapping.references import instances, is_users
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.plain_marks import has_memory

ClassName = tuple[str, str]
_CACHED_FUNCTION = type(functools.cache(len))


class Pickler(ops.Pickler):
    """It takes the user's own code by value."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, GlobalTensor):
            return _same, (whole_of(value),)
        if issubclass(kind, Tensor):
            return self.reduce_tensor(value) if is_ordinary(value) else NotImplemented
        for position, default in enumerate(seeds.DEFAULTS):  # as after `from random import gauss`
            if value is default:
                return rebuild_default_generator, (position,)
        if kind is torch.Generator:
            return rebuild_generator, (value.device.type, value.get_state().numpy().tobytes())
        if kind is torch.device and value.type == "cuda" and value.index is not None and world.has_gpu():
            return world.local_device, ("cuda",)
        if kind is CodeType:  # cloudpickle would drop its file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CACHED_FUNCTION and is_users(value):
            return rebuild_cached, (value.__wrapped__, value.cache_parameters())
        if kind is FunctionType and (compiled := capture.parts_of_compiled(value)) is not None:
            return operator.call, compiled
        if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _reduce_torchscript(value)
        if issubclass(kind, nn.Module) and (is_parametrized(value) or capture.is_compiled_in_place(value)):
            return object.__new__, (kind,), vars(value)  # `__getstate__` refuses one, and undoes the other.
        return super().reducer_override(value)

    def reduce_tensor(self, tensor: Tensor) -> Any:
        """Only its own elements: torch would take the whole storage, such as a dataset for one row."""
        dense = tensor.detach().to("cpu", copy=True)
        memory = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        layout = dense.dtype, tuple(dense.shape), dense.stride(), tensor.device.type
        return dressed((rebuild_tensor, (memory.tobytes(), *layout)), tensor)


def _reduce_torchscript(script: Any) -> Any:
    torch.jit.save(script, file := io.BytesIO())
    weights = script.parameters() if isinstance(script, nn.Module) else ()
    return rebuild_torchscript, (file.getvalue(), any(weight.is_cuda for weight in weights))


def is_ordinary(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and has_memory(tensor) and not tensor.is_conj() and not tensor.is_neg()


def dressed(values: tuple[Callable[..., Tensor], tuple[Any, ...]], like: Tensor) -> Any:
    """A reduction that makes the values, and gives them the class and the attributes of `like`."""
    arguments = *values, isinstance(like, nn.Parameter), like.requires_grad and like.is_leaf
    return rebuild_dressed, arguments, vars(like) or None, None, None, rebuild_attributes


def whole_of(tensor: GlobalTensor) -> Tensor:
    with torch.inference_mode(False), torch.no_grad():
        whole: Tensor = gather(tensor)
    return rebuild_dressed(
        _same, (whole,), isinstance(tensor, nn.Parameter), tensor.requires_grad and tensor.is_leaf
    )


def _same(value: Any) -> Any:
    return value


def rebuild_tensor(memory: bytes, dtype: torch.dtype, shape: Any, stride: Any, device_type: str) -> Tensor:
    device = world.local_device(device_type)
    if not memory:
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return torch.frombuffer(bytearray(memory), dtype=dtype).as_strided(shape, stride).to(device, copy=True)


def rebuild_dressed(make: Callable[..., Tensor], args: Any, is_parameter: bool, needs_grad: bool) -> Tensor:
    with torch.inference_mode(False):
        values = make(*args)
        return nn.Parameter(values, needs_grad) if is_parameter else values.requires_grad_(needs_grad)


def rebuild_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def rebuild_default_generator(position: int) -> Any:
    return seeds.DEFAULTS[position]


def rebuild_generator(device_type: str, state: bytes) -> torch.Generator:
    generator = torch.Generator(world.local_device(device_type))
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def rebuild_torchscript(data: bytes, is_on_gpu: bool) -> Any:
    return torch.jit.load(io.BytesIO(data), world.local_device("cuda") if is_on_gpu else None)


def rebuild_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Codec:
    """Classes go by name where the receiver has them. By value, they would come back as other classes."""

    def __init__(self, referred_to: list[Any]) -> None:
        self._classes: dict[ClassName, type] = {}
        self.learn(referred_to)
        self._on_every_rank = dict(self._classes)

    def learn(self, values: list[Any]) -> None:
        """Take note of the classes in what a function or an item refers to."""
        classes = [kind for kind in instances(values, type) if is_users(kind)]
        counts = Counter(map(_name_of, classes))
        self._classes = {
            _name_of(kind): kind for kind in classes if counts[_name_of(kind)] == 1
        } | self._classes

    def dumps(self, value: Any, *, is_item: bool) -> bytes:
        def reference(kind: Any) -> tuple[str, ClassName] | None:
            if not issubclass(type(kind), type) or not is_users(kind):
                return None
            path = kind.__module__, kind.__qualname__
            name = _name_of(kind)
            if (self._on_every_rank if is_item else self._classes).get(name) is kind:
                return "known", name
            return ("imported", path) if not (is_item and world.is_led) and _imported(path) is kind else None

        file = io.BytesIO()
        with ExitStack() as stack, _torch.unseen():
            pickler = Pickler(file, stack)
            pickler.persistent_id = reference
            pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        def find(reference: tuple[str, ClassName]) -> Any:
            how, name = reference
            if (kind := (how == "known" and self._classes.get(name)) or _imported(name)) is None:
                raise pickle.UnpicklingError(f"rank {world.rank()} has no class {'.'.join(name)}")
            return kind

        unpickler = pickle.Unpickler(io.BytesIO(data))
        unpickler.persistent_load = find  # type: ignore[method-assign]
        with _torch.unseen():
            return unpickler.load()


def _name_of(kind: type) -> ClassName:
    """A follower's copy has lost its qualified name."""
    return kind.__module__, kind.__name__


def _imported(name: ClassName) -> Any:
    with suppress(KeyError, AttributeError):
        return operator.attrgetter(name[1])(sys.modules[name[0]])

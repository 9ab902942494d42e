"""Copies of the function: one without global tensors, and one for a leader's followers."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import storages
from globalmode.comm.source_lines import SourceLine, caller
from globalmode.errors import GlobalModeError
from globalmode.leader import freshness
from globalmode.mapping import pickling, seeds
from globalmode.mapping.references import instances, is_users
from globalmode.tensor.global_tensor import GlobalTensor


def with_whole_tensors(value: Any) -> Any:
    """A deep copy with each global tensor gathered. It shares plain tensors, generators and classes."""
    kept: dict[int, Any] = {}

    def reference(part: Any) -> int | None:
        if not issubclass(type(part), (Tensor, type, ModuleType, *seeds.KINDS)):
            return None
        if id(part) not in kept:
            kept[id(part)] = part, pickling.whole_of(part) if isinstance(part, GlobalTensor) else part
        return id(part)

    way_out = "Give the function whole tensors, as from gm.gather(x), in place of global ones."
    unpickler = pickle.Unpickler(io.BytesIO(_dumps(pickling.Pickler, value, way_out, reference)))
    unpickler.persistent_load = lambda key: kept[key][1]  # type: ignore[method-assign]
    with _torch.unseen():
        return unpickler.load()


def _dumps(make: Callable[..., Any], value: Any, way_out: str, reference: Any) -> bytes:
    file = io.BytesIO()
    with ExitStack() as stack, _torch.unseen():
        pickler = make(file, stack)
        pickler.persistent_id = reference
        try:
            pickler.dump(value)
        except GlobalModeError:
            raise
        except Exception as error:
            raise GlobalModeError(
                f"gm.map at {caller()} has to copy its function with all that it refers to, but "
                f"{error}. {way_out}"
            ) from None
    return file.getvalue()


class _Values(NamedTuple):
    """Stands for the values of one of the tensors that go beside the pickle."""

    position: int


class _WithoutValues(pickling.Pickler):
    def __init__(self, tensors: list[Tensor], *args: Any) -> None:
        super().__init__(*args)
        self._tensors = tensors

    def reduce_tensor(self, tensor: Tensor) -> Any:
        self._tensors.append(tensor)
        return pickling.dressed((Tensor.detach, (_Values(len(self._tensors) - 1),)), tensor)


def for_followers(value: Any) -> tuple[bytes, list[Tensor]]:
    """The tensors go as all weights do: once, and again only when they have changed."""
    tensors: list[Tensor] = []
    way_out = (
        "Make that inside the function, or start with `globalmode run --every-rank`, which copies nothing."
    )
    reference = lambda part: part.position if type(part) is _Values else None  # noqa: E731
    return _dumps(partial(_WithoutValues, tensors), value, way_out, reference), tensors


def on_follower(data: bytes, copies: list[Tensor]) -> Any:
    """The function may write to its weights, which must not reach the copies that a follower keeps."""
    own: dict[torch.UntypedStorage, Tensor] = {}

    def values(position: int) -> Tensor:
        copy = copies[position].detach()
        if not copy.numel():
            return copy
        if (storage := copy.untyped_storage()) not in own:
            own[storage] = storages.lazy_copy(freshness.memory_of(copy))
        whole = own[storage][: storage.nbytes() // copy.itemsize * copy.itemsize].view(copy.dtype)
        return whole.as_strided(copy.shape, copy.stride(), copy.storage_offset())

    unpickler = pickle.Unpickler(io.BytesIO(data))
    unpickler.persistent_load = values  # type: ignore[method-assign]
    with torch.inference_mode(False), _torch.unseen():
        return unpickler.load()


class Patch(NamedTuple):
    """A function of the user's that has been put into an installed class or module."""

    owner: Any
    name: str
    line: SourceLine
    pickled: tuple[bytes, list[Tensor]] | None
    """None if that has failed."""


def patches_in(referred_to: list[Any]) -> list[Patch]:
    """A follower imports installed code afresh, and would compute without these."""
    classes = {base for kind in instances(referred_to, type) for base in kind.__mro__}
    classes |= {base for kind in set(map(type, referred_to)) for base in kind.__mro__}
    homes = {getattr(each, "__module__", None) for each in (*classes, *instances(referred_to, FunctionType))}
    modules = {sys.modules.get(str(name)) for name in (*homes, "torch", "torch.nn.functional")}
    owners: set[Any] = {*classes, Tensor, *modules, *instances(referred_to, ModuleType)} - {None}
    return [
        Patch(owner, name, _line_of(value), _pickled(value))
        for owner in owners
        if not is_users(owner)
        for name, value in list(vars(owner).items())
        if type(value) is FunctionType
        and value.__globals__.get("__name__") in sys.modules
        and is_users(value)
    ]


def _line_of(function: FunctionType) -> SourceLine:
    return SourceLine(function.__code__.co_filename, function.__code__.co_firstlineno)


def _pickled(function: FunctionType) -> tuple[bytes, list[Tensor]] | None:
    """Pickle would send one made with `functools.wraps` by name, and the follower would find the original."""
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    try:
        return for_followers(copy)
    except GlobalModeError:
        return None


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name, line, pickled in patches:
            was = vars(owner)
            if type(was.get(name)) is FunctionType and _line_of(was[name]) == line:
                continue  # This rank has made it too, as in `sitecustomize`.
            if pickled is None:
                raise GlobalModeError(
                    f"{owner.__name__}.{name} has been replaced by the function at {line}, which gm.map "
                    "cannot pickle for the followers. Start with `globalmode run --every-rank`."
                )
            function = on_follower(*pickled)
            undo.callback(
                partial(setattr, owner, name, was[name]) if name in was else partial(delattr, owner, name)
            )
            setattr(owner, name, function)
        yield

"""DataLoader workers stay local: a dataset's global tensors are gathered before they fork."""

import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from globalmode import _torch
from globalmode._torch import frames
from globalmode.arguments import Args, Kwargs, replaced
from globalmode.comm.source_lines import is_machinery
from globalmode.engine import commands
from globalmode.engine.commands import Sharing
from globalmode.forks import register_at_fork
from globalmode.tensor.global_tensor import GlobalTensor, swap_shards
from globalmode.tensor.sharding import everywhere

_GATHERED = "_globalmode_gathered"
_for_child: list[tuple[GlobalTensor, GlobalTensor]] = []  # each tensor, and its value on every rank


def install() -> None:
    register_at_fork(before=_before_fork, after_in_parent=_for_child.clear, after_in_child=_in_child)


def _before_fork() -> None:
    starting = frames.starting_loader()
    if starting is None:
        return
    loader, iterator = starting
    if _GATHERED not in vars(iterator):  # once for all of its workers
        with _torch.no_torch_function():
            found = _reachable([loader.dataset, loader.collate_fn])
            vars(iterator)[_GATHERED] = [(tensor, _everywhere(tensor)) for tensor in found]
    _for_child[:] = vars(iterator)[_GATHERED]


def _everywhere(tensor: GlobalTensor) -> GlobalTensor:
    whole = commands.read(tensor)
    return commands.redistribute(whole, everywhere(whole.device.type, tuple(whole.shape)), Sharing.MIRROR)


def _in_child() -> None:
    for tensor, whole in _for_child:
        swap_shards(tensor, whole)
    _for_child.clear()  # a worker may fork too
    GlobalTensor.__torch_function__ = classmethod(_as_plain)  # type: ignore[assignment,method-assign]


def _as_plain(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    def plain(value: Any) -> Any:
        return replaced(value, commands.read, GlobalTensor)

    with _torch.no_subclass_function():
        return func(*plain(tuple(args)), **{name: plain(value) for name, value in (kwargs or {}).items()})


def _reachable(roots: list[Any]) -> Iterator[GlobalTensor]:
    """The global tensors that these objects hold or that their code names, in the same order on all ranks."""
    seen: dict[int, Any] = {}
    while roots:
        value = roots.pop()
        if isinstance(value, str | bytes | int | float | type | ModuleType) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, GlobalTensor):
            yield value
        elif isinstance(value, dict):
            roots += value.values()
        elif isinstance(value, list | tuple):
            roots += value
        elif isinstance(value, FunctionType):
            if (
                not is_machinery(value.__code__.co_filename)
                and "site-packages" not in value.__code__.co_filename
            ):
                used = inspect.getclosurevars(value)
                roots += [*used.nonlocals.values(), *used.globals.values()]
        elif not isinstance(value, torch.Tensor):
            roots += getattr(value, "__dict__", {}).values()
            roots += [getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__call__")]

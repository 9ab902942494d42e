"""DataLoader workers stay local: a dataset's global tensors are gathered before they fork."""

import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from globalmode import _torch
from globalmode.comm.source import is_machinery
from globalmode.dispatch.arguments import Args, Kwargs, replaced
from globalmode.tensor.base import GlobalTensor
from globalmode.tensor.form import broadcast_form
from globalmode.tensor.part import Part
from globalmode.tensor.sharding import all_ranks

_GATHERED = "_globalmode_gathered"
_for_child: list[tuple[GlobalTensor, torch.Tensor]] = []


def _before_fork() -> None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (
        frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("loader"), DataLoader)
    ):
        frame = frame.f_back
    if frame is None:
        return
    loader, iterator = frame.f_locals["loader"], frame.f_locals["self"]
    if _GATHERED not in vars(iterator):  # once for all of its workers
        with _torch.no_torch_function():
            found = _reachable([loader.dataset, loader.collate_fn])
            vars(iterator)[_GATHERED] = [(tensor, tensor._part.whole()) for tensor in found]
    _for_child[:] = vars(iterator)[_GATHERED]


def _in_child() -> None:
    for tensor, whole in _for_child:
        with _torch.no_torch_function():
            tensor._part = Part(whole, broadcast_form(whole, all_ranks(whole.device.type)))
    GlobalTensor.__torch_function__ = classmethod(_as_plain)  # type: ignore[assignment,method-assign]


def _as_plain(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    def plain(value: Any) -> Any:
        return replaced(value, lambda tensor: tensor._part.whole(), GlobalTensor)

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


os.register_at_fork(before=_before_fork, after_in_parent=_for_child.clear, after_in_child=_in_child)

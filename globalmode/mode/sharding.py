"""`--shard-weights`: sharding every module before it moves to a device, or else before its first call."""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from weakref import ref

import torch
from torch import nn

from globalmode import _torch
from globalmode._torch import guards
from globalmode.comm import startup, world
from globalmode.convert.contents import Item, collect
from globalmode.convert.sharded_weights import shard
from globalmode.dispatch import patches
from globalmode.mode.block import current_global_mode, is_in_block
from globalmode.tensor.metadata import count_users, is_stored

is_on = False

_WORTH_CUTTING_ALONE = 64 << 10  # bytes, for a weight whose model is not yet known

_seen: dict[int, tuple[object, object]] = {}
"""By each module's id: the `_version` of its own parameters, and a weak reference that forgets it.

This assumes only that a weight which has been left whole may stay so.
"""


def enable() -> None:
    global is_on
    if is_on:
        return
    is_on = True
    patches.apply()
    for name in "to", "cuda":
        setattr(nn.Module, name, _sharding_first(getattr(nn.Module, name), name))
    nn.Module.to_empty = _by_way_of_host(nn.Module.to_empty)  # type: ignore[method-assign]
    nn.modules.module.register_module_parameter_registration_hook(_on_new_weight)


def before_call(module: nn.Module) -> None:
    seen = _seen.get(id(module))
    if (seen is None or seen[0] != _version(module)) and current_global_mode().is_enabled and _may_shard():
        _shard(module, spares_held=True)


def _may_shard() -> bool:
    """Not in code that one rank runs alone, nor while torch is tracing or differentiating the module."""
    link = world.started()
    return not (
        torch.compiler.is_compiling()
        or (is_in_block() and not current_global_mode().is_enabled)
        or world.in_worker()
        or (link is not None and link.thread not in (threading.get_ident(), None))
        or _torch.in_backward()
        or _torch.is_recording()
        or _torch.call_context() is _torch.TRANSFORMED
    )


def _shard(module: nn.Module, spares_held: bool) -> None:
    with _torch.unseen():
        startup.start()
        items, modules = collect(module)
        shard(items, modules, spares_held=spares_held)
        if not any(nn.parameter.is_lazy(item.tensor) or item.tensor.is_meta for item in items):
            _seen.update({id(m): (_version(m), ref(m, partial(_seen.pop, id(m)))) for m in modules.values()})


def _version(module: nn.Module) -> object:
    """It changes when a weight is replaced, or becomes whole, as by `weight.data = plain`."""
    table = _torch.own_tensors(module)[0]
    if not isinstance(table, dict):  # A scripted module's is in C++.
        return None
    return guards.dict_version(table), *map(is_stored, table.values())


def _sharding_first(move: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(move)
    def sharded_move(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        device = _torch.parse_to(*args, **kwargs)[0] if name == "to" else torch.device("cuda")
        if device is not None and device.type != "meta" and _may_shard():
            target = world.device_type(device.type)
            # A move parts a weight from the tensors that shared its memory, in one process too.
            _shard(module, spares_held=any(p.device.type == target for p in module.parameters()))
        return move(module, *args, **kwargs)

    return sharded_move


def _by_way_of_host(to_empty: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(to_empty)
    def sharded_empty(module: nn.Module, *, device: Any, recurse: bool = True) -> Any:
        if device is None or not recurse or not _may_shard():
            return to_empty(module, device=device, recurse=recurse)
        return to_empty(module, device="cpu").to(device)

    return sharded_empty


def _on_new_weight(module: nn.Module, name: str, weight: Any) -> None:
    """A model that is built on a device is cut weight by weight, before the next one takes its memory."""
    with _torch.unseen():
        if type(weight) is not nn.Parameter or weight.is_cpu or weight.is_meta or not _may_shard():
            return
        item = Item(weight, [name], [({name: weight}, name)])
        if item.kind == "plain" and weight.nbytes >= _WORTH_CUTTING_ALONE and count_users(weight) == 1:
            startup.start()
            shard([item], {})

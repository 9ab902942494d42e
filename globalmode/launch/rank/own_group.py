"""Letting a script start torch's default process group itself, though the rank has started one already."""

import functools
import inspect
from typing import Any

import torch.distributed as dist

from globalmode.comm import world


def allow() -> None:
    """The script's first `init_process_group` replaces our group, so that its backend and options hold.

    Global mode keeps working, since its own connections are not among torch's groups.
    """
    if not dist.is_initialized():
        return
    initialize, is_ours = dist.init_process_group, True

    @functools.wraps(initialize)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        nonlocal is_ours
        if not is_ours or world.started() is None:
            return initialize(*args, **kwargs)
        is_ours = False
        if dist.is_initialized():
            dist.destroy_process_group()
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        if given.get("store") is None and given.get("init_method") in (None, "env://"):
            # The launcher's store may still hold our group's addresses under the same keys.
            store, rank, size = next(
                dist.rendezvous("env://", given.get("rank", -1), given.get("world_size", -1))
            )
            given |= {"init_method": None, "store": dist.PrefixStore("script", store)}
            given |= {"rank": rank, "world_size": size}
        initialize(**given)

    for module in (dist, dist.distributed_c10d):
        vars(module)["init_process_group"] = init_process_group

"""Who this rank is, which device is its own, and its link to the others once `startup` has made one."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from globalmode import _torch
from globalmode.comm import gpus
from globalmode.comm.link import Link
from globalmode.comm.source_lines import caller
from globalmode.errors import GlobalModeError, PlacementError
from globalmode.forks import register_at_fork

_RANK_PID = "GLOBALMODE_RANK_PID"

LOST_ROWS = "uses a tensor whose rows were on ranks that have ended. Compute it again."

_link: Link | None = None
is_child = os.environ.get(_RANK_PID) == str(os.getppid())
"""Whether a connected rank started this process."""
is_led = False
"""Whether the first rank alone runs the program, and the others follow its commands."""


class _Thread(threading.local):
    is_alone = False


_thread = _Thread()


@contextmanager
def working_alone() -> Iterator[None]:
    """For code that no other rank runs, as in `gm.map`: it is local, and its files are its own."""
    was_alone, _thread.is_alone = _thread.is_alone, True
    try:
        yield
    finally:
        _thread.is_alone = was_alone


def is_working_alone() -> bool:
    return _thread.is_alone


def require_others() -> None:
    if _thread.is_alone:
        raise GlobalModeError(
            f"{caller()} uses a global tensor inside gm.map, where each rank works on its own. "
            "Make it whole with gm.gather(x) before the call, or pass the items as a list."
        )


def rank() -> int:
    """This process's rank: 0 when it runs alone."""
    if _link is not None:
        return _link.rank
    return dist.get_rank() if dist.is_initialized() else variable("RANK", 0)


def world_size() -> int:
    """How many ranks run the program."""
    if _link is not None:
        return _link.size
    return dist.get_world_size() if dist.is_initialized() else variable("WORLD_SIZE", 1)


def in_worker() -> bool:
    """Whether this process is a child of a rank, such as a DataLoader's worker, or is `working_alone`."""
    if is_child or _thread.is_alone or get_worker_info() is not None:
        return True
    if _link is not None:
        return False
    parent = multiprocessing.parent_process()  # Under a fork server this is not the system's parent.
    return parent is not None and os.environ.get(_RANK_PID) == str(parent.pid)


def set_link(link: Link) -> None:
    """This process is a connected rank from now on, and those that it starts are not."""
    global _link
    _link = link
    os.environ[_RANK_PID] = str(os.getpid())


def set_led_link(link: Link | None) -> None:
    """This process is a leader or a follower from now on or, with None, on its own again."""
    global _link, is_led, is_child
    _link, is_led, is_child = link, link is not None, False
    os.environ.pop(_RANK_PID, None)


def link() -> Link:
    """The connections, for a collective that is about to begin. The ranks must have started."""
    require_others()
    if _link is None and not is_child:
        raise GlobalModeError(f"{caller()} {LOST_ROWS}")
    if _link is None or is_child:
        raise GlobalModeError(
            f"{caller()} needs data from other ranks, but runs in a worker process, which cannot reach them. "
            "Give the DataLoader or pool whole tensors (gm.gather(x) before it starts), or use num_workers=0."
        )
    if not is_led and threading.get_ident() != _link.thread and not _in_autograd_thread():
        raise GlobalModeError(
            f"{caller()} needs data from other ranks, but runs in a second thread "
            f"({threading.current_thread().name}), where ranks would reach their collectives in any order. "
            "Call gm.gather(x) in the main thread and hand the result to this one. Under "
            "`globalmode run --leader` any thread may do this, and may call a model with sharded weights."
        )
    return _link


def require_every_rank(function: str) -> None:
    if is_led:
        raise GlobalModeError(
            f"{function}() at {caller()} needs every rank to call it, but only the leader runs the script. "
            "Make the whole tensor and use gm.to_global(), or start with `globalmode run --every-rank`."
        )


def started() -> Link | None:
    """The connections, if this process is a rank and has any."""
    return None if is_child else _link


def device_type(type: str) -> str:
    """The type of device that stands in for `type`: the CPU for CUDA under `--device cpu`."""
    return "cpu" if type == "cuda" and os.environ.get("GLOBALMODE_DEVICE") == "cpu" else type


def local_device(type: str) -> torch.device:
    """This rank's device of that type."""
    type = device_type(type)
    with _torch.no_torch_function():
        if type in ("cpu", "meta"):
            return torch.device(type)
        if type == "cuda" and torch.cuda.is_initialized():
            return torch.device(type, gpus.own())
        backend = getattr(torch, usable_type(type))
        return torch.device(type, gpus.own() if type == "cuda" else backend.current_device())


def has_gpu() -> bool:
    """Whether "cuda" is a GPU here. Unlike `torch.cuda.is_available`, this does not start the driver."""
    return device_type("cuda") == "cuda" and torch.cuda.device_count() > 0


def usable_type(type: object) -> str:
    name = str(type) if isinstance(type, torch.device) else type
    extension = _torch.extension_device_type()
    known = ["cpu", "cuda", *([extension] if hasattr(torch, extension) else [])]
    if not isinstance(name, str) or name not in known:
        advice = f"Use one of {', '.join(map(repr, known))}."
        if isinstance(name, str) and (bare := name.partition(":")[0]) in known:
            advice = f"Write {bare!r} and choose devices with ranks=[...]: each rank has its own."
        raise PlacementError(f"{type!r} is not a device type for a placement. {advice}")
    name = device_type(name)
    if name != "cpu" and not getattr(torch, name).is_available():
        raise PlacementError(
            f"a placement on {name!r} needs a GPU, but PyTorch finds none on this machine. "
            "Use 'cpu', or run the script as it is with `globalmode run --device cpu`."
        )
    return name


def variable(name: str, default: int) -> int:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.isdecimal():
        raise GlobalModeError(f"{name}={text!r} is not a whole number. Unset it, or let the launcher set it.")
    return int(text)


def _become_child() -> None:
    global is_child
    is_child = is_child or _link is not None


register_at_fork(after_in_child=_become_child)


def _in_autograd_thread() -> bool:
    """Whether torch made this thread to run a device's backward pass, while the user's thread waits."""
    return _torch.in_backward() and threading.current_thread().name.startswith("Dummy-")

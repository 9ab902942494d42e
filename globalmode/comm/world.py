"""Who this rank is, which device is its own, and starting the process group on first use."""

import atexit
import math
import multiprocessing
import os
import random
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from globalmode import _torch
from globalmode.comm.link import Link
from globalmode.comm.source import caller
from globalmode.errors import GlobalModeError, PlacementError
from globalmode.layouts import Placement

_DEFAULT_TIMEOUT = 1800.0
_SHORTEST_START_TIMEOUT = 60.0  # Ranks finish importing at different times, whatever a collective may take.
_RANK_PID = "GLOBALMODE_RANK_PID"

_link: Link | None = None
_gpu: int | None = None
_is_child = os.environ.get(_RANK_PID) == str(os.getppid())


def rank() -> int:
    """This process's rank: 0 when it runs alone."""
    if _link is not None:
        return _link.rank
    return dist.get_rank() if dist.is_initialized() else _variable("RANK", 0)


def world_size() -> int:
    """How many ranks run the program."""
    if _link is not None:
        return _link.size
    return dist.get_world_size() if dist.is_initialized() else _variable("WORLD_SIZE", 1)


def in_worker() -> bool:
    """Whether this process is a child of a rank, such as a DataLoader's worker."""
    if _is_child or get_worker_info() is not None:
        return True
    if _link is not None:
        return False
    parent = multiprocessing.parent_process()  # Under a fork server this is not the system's parent.
    return parent is not None and os.environ.get(_RANK_PID) == str(parent.pid)


def start() -> None:
    """Connect the ranks, pick this rank's GPU and adopt the first rank's random state.

    Every rank must call it, and later calls do nothing. A group that the user started is reused.
    """
    global _link, _gpu
    if _link is not None or world_size() == 1 or in_worker():
        return
    # Both are built on this module.
    from globalmode.comm import agreement, objects

    timeout = _timeout()
    patience = timedelta(seconds=max(timeout, _SHORTEST_START_TIMEOUT))
    with _torch.no_torch_function():
        _gpu = _pick_gpu()
        has_gpu = _gpu is not None
        try:
            if not dist.is_initialized():
                _start_group(has_gpu, patience)
            with _patient_threads():
                _link = Link(_torch.private_gloo("globalmode", patience), patience.total_seconds())
        except (RuntimeError, ValueError) as error:
            raise GlobalModeError(
                f"rank {rank()} of {world_size()} could not connect to the others at {caller()}: {error}\n"
                "Every rank must get this far. Start the program with `globalmode run` or torchrun; "
                "to run it in one process, unset RANK and WORLD_SIZE."
            ) from error
        os.environ[_RANK_PID] = str(os.getpid())
        os.register_at_fork(after_in_child=_become_child)
        agreement.reset()
        atexit.register(agreement.check_at_exit)

        gpus = objects.all_gather_object(_gpu_identity() if has_gpu else None)
        if None not in gpus and len(set(gpus)) == len(gpus) and dist.is_nccl_available():
            _link.nccl = dist.new_group(backend="nccl", timeout=patience)
        _adopt_random_state(objects.broadcast_object(_random_state(None not in gpus)))
        _link.timeout = timeout


def start_lone_group() -> None:
    """Give a world of one rank a process group, which we never need but other libraries may."""
    _keep_to_loopback()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_stop_group)


def link() -> Link:
    """The connections, for a collective that is about to begin. There must be several ranks."""
    if _link is None:
        start()
    if _link is None or _is_child:
        raise GlobalModeError(
            f"{caller()} needs data from other ranks, but runs in a worker process, which cannot reach them. "
            "Give the DataLoader or pool whole tensors (gm.gather(x) before it starts), or use num_workers=0."
        )
    if threading.get_ident() != _link.thread and not _in_autograd_thread():
        raise GlobalModeError(
            f"{caller()} needs data from other ranks, but runs in a second thread "
            f"({threading.current_thread().name}), where ranks would reach their collectives in any order. "
            "Call gm.gather(x) in the main thread and hand the result to this one."
        )
    return _link


def started() -> Link | None:
    """The connections, if this process is a rank and has any."""
    return None if _is_child else _link


def placement(type: str, ranks: Any = None) -> Placement:
    """Ranks that hold a tensor on one type of device. Nested lists give several axes; the default is all.

    >>> placement("cpu")
    placement('cpu', ranks=[0])
    """
    size = world_size()
    result = Placement(_usable_type(type), range(size) if ranks is None else ranks)
    if max(result.flat) >= size:
        raise PlacementError(
            f"rank {max(result.flat)} in ranks={result.ranks} does not exist: the world size is {size}. "
            f"Use ranks below {size}, or start more with `globalmode run -n {max(result.flat) + 1}`."
        )
    start()
    return result


def device_type(type: str) -> str:
    """The type of device that stands in for `type`: the CPU for CUDA under `--device cpu`."""
    return "cpu" if type == "cuda" and os.environ.get("GLOBALMODE_DEVICE") == "cpu" else type


def local_device(type: str) -> torch.device:
    """This rank's device of that type."""
    type = device_type(type)
    with _torch.no_torch_function():
        if type in ("cpu", "meta"):
            return torch.device(type)
        if type == "cuda" and _gpu is not None:  # The current device is per thread, and scripts change it.
            return torch.device(type, _gpu)
        return torch.device(type, getattr(torch, _usable_type(type)).current_device())


def _usable_type(type: object) -> str:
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


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.isdecimal():
        raise GlobalModeError(f"{name}={text!r} is not a whole number. Unset it, or let the launcher set it.")
    return int(text)


def _timeout() -> float:
    text = os.environ.get("GLOBALMODE_TIMEOUT")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise GlobalModeError(f"GLOBALMODE_TIMEOUT={text!r} is not a time. Give seconds, such as 600.")
    return min(seconds, 1e6)  # Gloo counts milliseconds in 32 bits.


def _pick_gpu() -> int | None:
    """Make this rank's GPU the current one, unless the user has chosen. Ranks may have to share."""
    if device_type("cuda") != "cuda" or not torch.cuda.is_available():
        return None
    if not torch.cuda.is_initialized() or torch.cuda.current_device() == 0:
        torch.cuda.set_device(_variable("LOCAL_RANK", rank()) % torch.cuda.device_count())
    return torch.cuda.current_device()


def _gpu_identity() -> tuple[str, str]:
    return socket.gethostname(), str(torch.cuda.get_device_properties(_gpu).uuid)


def _start_group(has_gpu: bool, timeout: timedelta) -> None:
    size, path = world_size(), os.environ.get("GLOBALMODE_STORE")
    neighbours = size if path else _variable("LOCAL_WORLD_SIZE", 1)
    if neighbours == size:
        _keep_to_loopback()
    own_gpus = has_gpu and dist.is_nccl_available() and neighbours <= torch.cuda.device_count()
    store = dist.FileStore(path, size) if path else None
    if store is not None:
        store.set_timeout(timeout)
    backend = "cpu:gloo,cuda:nccl" if own_gpus else "gloo"
    hook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=rank(), world_size=size, timeout=timeout)
    sys.excepthook = hook  # torch's own would put "[rank0]:" before every line of a traceback.
    atexit.register(_stop_group)


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started in here do not push a running thread off its core when they wake.

    Gloo's socket thread spins on a lock that a sender holds. Where ranks fill all cores it would displace
    that very sender, and turn a collective of 0.2 ms into a whole time slice.
    """
    is_changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if sys.platform == "linux" and is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _keep_to_loopback() -> None:
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")


def _stop_group() -> None:
    if dist.is_initialized() and not _is_child:
        dist.destroy_process_group()


def _random_state(with_gpu: bool) -> dict[str, Any]:
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if with_gpu else None,
    }


def _adopt_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])


def _become_child() -> None:
    global _is_child
    _is_child = True


def _in_autograd_thread() -> bool:
    """Whether torch made this thread to run a device's backward pass, while the user's thread waits."""
    return _torch.in_backward() and threading.current_thread().name.startswith("Dummy-")

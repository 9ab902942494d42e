"""Connecting the ranks on first use, and disconnecting them at exit."""

import atexit
import math
import os
import pickle
import random
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol, cast

import numpy as np
import torch
import torch.distributed as dist

from globalmode import _torch
from globalmode._torch import cuda as torch_cuda
from globalmode.comm import agreement, gpus, world
from globalmode.comm.link import Link, from_bytes
from globalmode.comm.source_lines import caller
from globalmode.comm.world import device_type, in_worker, rank, world_size
from globalmode.errors import GlobalModeError, PlacementError
from globalmode.layouts import Placement

_DEFAULT_TIMEOUT = 1800.0
LONGEST_TIMEOUT = 1e6  # Gloo's sockets count milliseconds in 32 bits.
SHORTEST_START_TIMEOUT = 60.0  # Ranks finish importing at different times, whatever a collective may take.

_has_one_random_state = _owns_default_group = _has_failed = False


def start() -> None:
    """Connect the ranks and adopt the first rank's random state.

    Every rank must call it, and later calls do nothing. A group that the user started is reused.
    """
    global _has_one_random_state
    if _has_one_random_state or world.is_led or world_size() == 1 or in_worker():
        return
    connect()
    link = world.link()
    timeout, link.timeout = link.timeout, max(link.timeout, SHORTEST_START_TIMEOUT)
    try:
        with _torch.no_torch_function():
            own = pickle.dumps(_random_state())
            shared = agreement.share(link, "a message from rank 0", None if link.rank else own)
            _adopt_random_state(pickle.loads(shared.get(0, own)))
    finally:
        link.timeout = timeout
    _has_one_random_state = True


def connect() -> None:
    """The part of `start` that a program which manages its own ranks does not notice."""
    if world.started() is not None or world_size() == 1 or in_worker():
        return
    timeout = configured_timeout()
    patience = timedelta(seconds=max(timeout, SHORTEST_START_TIMEOUT))
    neighbours = world_size() if os.environ.get("GLOBALMODE_STORE") else world.variable("LOCAL_WORLD_SIZE", 1)
    with _torch.no_torch_function():
        if device_type("cuda") == "cuda":
            gpus.assign(world.variable("LOCAL_RANK", rank()), neighbours)
        try:
            if not dist.is_initialized():
                _start_group(neighbours, patience)
            store = torch_cuda.default_store()
            with patient_threads():
                gloo = _torch.private_gloo(
                    dist.PrefixStore("globalmode", store), rank(), world_size(), patience
                )
            world.set_link(Link(gloo, timeout, store))
        except (RuntimeError, ValueError) as error:
            raise GlobalModeError(
                f"rank {rank()} of {world_size()} could not connect to the others at {caller()}: {error}\n"
                "Every rank must get this far. Start the program with `globalmode run` or torchrun; "
                "to run it in one process, unset RANK and WORLD_SIZE."
            ) from error
        agreement.reset()
        atexit.register(_stop)
        atexit.register(agreement.check_at_exit)


def start_lone_group() -> None:
    """Give a world of one rank a process group, which we never need but other libraries may."""
    global _owns_default_group
    _keep_to_loopback()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _owns_default_group = True
    atexit.register(_stop)


def mark_failed() -> None:
    """The program has raised, so this rank must not wait for the others as it exits."""
    global _has_failed
    _has_failed = True


def link() -> Link:
    """`world.link`, after starting the ranks if nothing has yet."""
    if world.started() is None:
        start()
    return world.link()


class _MakesPlacements(Protocol):
    def __call__(self, type: str, ranks: Any = None) -> Placement: ...
    def all(self, type: str) -> Placement: ...


def _with_all(function: Any) -> _MakesPlacements:
    """OneFlow spells all ranks as `placement.all("cuda")`."""
    function.all = lambda type: function(type)
    return cast(_MakesPlacements, function)


@_with_all
def placement(type: str, ranks: Any = None) -> Placement:
    """Ranks that hold a tensor on one type of device. Nested lists give several axes; the default is all.

    >>> placement("cpu")
    placement('cpu', ranks=[0])
    """
    size = world_size()
    result = Placement(world.usable_type(type), range(size) if ranks is None else ranks)
    if max(result.flat) >= size:
        raise PlacementError(
            f"rank {max(result.flat)} in ranks={result.ranks} does not exist: the world size is {size}. "
            f"Use ranks below {size}, or start more with `globalmode run -n {max(result.flat) + 1}`."
        )
    start()
    return result


def configured_timeout() -> float:
    text = os.environ.get("GLOBALMODE_TIMEOUT")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise GlobalModeError(f"GLOBALMODE_TIMEOUT={text!r} is not a time. Give seconds, such as 600.")
    return min(seconds, LONGEST_TIMEOUT)


def _start_group(neighbours: int, timeout: timedelta) -> None:
    global _owns_default_group
    size, path = world_size(), os.environ.get("GLOBALMODE_STORE")
    if neighbours == size:
        _keep_to_loopback()
    store = dist.FileStore(path, size) if path else None
    if store is not None:
        store.set_timeout(timeout)
    hook = sys.excepthook
    dist.init_process_group("gloo", store=store, rank=rank(), world_size=size, timeout=timeout)
    sys.excepthook = hook  # torch's own would put "[rank0]:" before every line of a traceback.
    _owns_default_group, group = True, weakref.ref(dist.group.WORLD)

    def add_nccl() -> None:
        is_still_default = dist.is_initialized() and dist.group.WORLD is group()
        if is_still_default and not world.is_child and dist.is_nccl_available() and gpus.are_enough():
            torch_cuda.add_nccl_to_default_group(timeout)

    if device_type("cuda") == "cuda":
        torch_cuda.when_cuda_starts(add_nccl)  # Making an NCCL backend now would start the driver.


@contextmanager
def patient_threads() -> Iterator[None]:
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


def _stop() -> None:
    """Destroying an NCCL communicator waits for all ranks, so it is aborted unless all have ended well."""
    if world.is_child or world.is_led:
        return
    link = world.started()
    own = None if link is None else link.nccl
    has_default = _owns_default_group and dist.is_initialized()
    is_listed_open = has_default and torch_cuda.has_listed_communicator()
    is_open = is_listed_open or (link is not None and link.nccl_is_open)
    must_abort = is_open and not _all_ended_well()
    if own is not None:
        own.abort() if must_abort else own.shutdown()
    if is_listed_open and must_abort:
        torch_cuda.abort_listed_groups()
    elif has_default:
        dist.destroy_process_group()


def _all_ended_well() -> bool:
    """A barrier that a rank which failed stays away from. Its exit tells the others."""
    link = world.started()
    if link is None or link.broken is not None or _has_failed or hasattr(sys, "last_value"):
        return False
    with _torch.no_torch_function():
        sends, receives = ([(peer, from_bytes(b"!")) for peer in link.peers] for _ in range(2))
        try:
            link.transfer(sends, receives)
        except GlobalModeError:
            return False
    return True


def _random_state() -> dict[str, Any]:
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": gpus.random_state(),
    }


def _adopt_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    gpus.set_random_state(state["cuda"])

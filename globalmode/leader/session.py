"""`gm.start()` and `gm.stop()`, and what `globalmode run` shares with them."""

import atexit
import functools
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist

import globalmode.api  # noqa: F401  It joins the layers.
from globalmode._torch import cuda as torch_cuda
from globalmode.comm import agreement, gpus, startup, world
from globalmode.comm.link import Link
from globalmode.dispatch import gradient_guards, gradients
from globalmode.engine import commands
from globalmode.errors import GlobalModeError, PlacementError, RankLostError
from globalmode.leader import connecting, derived, freshness, processes, signals
from globalmode.leader.following import Follower
from globalmode.leader.leading import Leader
from globalmode.leader.processes import Followers
from globalmode.mode import ambient
from globalmode.tensor import gathering, replicas

_RANK_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|GLOBALMODE_STORE"
)

_leader: Leader | None = None
_undo = ExitStack()
_asked_for: tuple[int, str | None] | None = None
_has_launcher = False
"""Whether `globalmode run` or torchrun has chosen the ranks. They then last as long as the program."""
last_reports: list[Any] = []
"""Those of the followers that ended last."""


class Started:
    """What `start` returns. As a context manager, it calls `stop`."""

    def __enter__(self) -> "Started":
        return self

    def __exit__(self, *exception: object) -> None:
        stop()

    def __repr__(self) -> str:
        return f"<globalmode: {world.world_size()} rank{'s' * (world.world_size() != 1)}>"


def start(ranks: int | None = None, device: str | None = None) -> Started:
    """Start followers, and run this thread and all later ones as if under `with global_mode():`.

    `ranks` counts this process too. The default is one for each GPU or, on CPUs, one for each core up to 4.
    `device="cpu"` runs even code that asks for CUDA on CPUs, and `"cuda"` insists on GPUs. Calling it again
    keeps the followers, unless it asks for others or one has failed. Under a launcher its ranks are used.
    """
    global _asked_for
    _check(ranks, device)
    if world.in_worker() or getattr(multiprocessing.current_process(), "_inheriting", False):
        return Started()  # A spawned worker is importing the script.
    if not _has_launcher and not world.is_led and world.world_size() > 1:
        _take_over_ranks()
    if not _has_launcher:
        wanted = ranks or processes.default_ranks(0 if device == "cpu" else gpus.count()), device
        if wanted != _asked_for or (_leader is not None and _leader.link.broken is not None):
            stop()
            _start_own(*wanted)
            _asked_for = wanted
    ambient.enable()
    return Started()


def stop() -> None:
    """End the followers and global mode. Global tensors are gathered first, and stay usable."""
    global _asked_for
    if world.in_worker():
        return
    ambient.disable()
    if not _has_launcher:
        _asked_for = None
        _gather_and_close()


def _check(ranks: object, device: object) -> None:
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise PlacementError(f"start() needs 1 or more ranks, not {ranks!r}. Leave it out to use every GPU.")
    if device not in (None, "cpu", "cuda"):
        raise PlacementError(
            f"start() takes device='cpu' or 'cuda', not {device!r}. Each rank has its own GPU."
        )
    if device == "cuda" and not gpus.count():
        raise PlacementError("start(device='cuda') needs a GPU, and PyTorch sees none. Use device='cpu'.")


def launch(followers: Followers | None) -> None:
    """For `globalmode run`: lead these followers for as long as the program lasts."""
    global _has_launcher
    _has_launcher = True
    _hide_rank_variables()
    if followers is not None:
        try:
            _lead(followers)
        except BaseException:
            _undo.close()
            raise


def _hide_rank_variables() -> None:
    for name in list(filter(_RANK_VARIABLES.fullmatch, os.environ)):
        del os.environ[name]


def _start_own(ranks: int, device: str | None) -> None:
    try:
        if device is not None:
            _set_variable("GLOBALMODE_DEVICE", device)
        if ranks > 1:
            _lead(Followers(ranks, "globalmode.leader.following"))
            assert _leader is not None
            for group in replicas.living_tensors():
                if group[0].placement.flat == (0,):
                    replicas.relocate(group[0], ranks)
                    _leader.adopt(group)
    except BaseException:
        _undo.close()
        raise


def _set_variable(name: str, value: str) -> None:
    before = os.environ.get(name)
    os.environ[name] = value
    _undo.callback(
        lambda: os.environ.pop(name, None) if before is None else os.environ.update({name: before})
    )


def _lead(followers: Followers) -> None:
    """Become the leader of followers that have been started."""

    def on_failure(cause: GlobalModeError) -> str:
        said = followers.post_mortem() if isinstance(cause, RankLostError) else ""
        followers.close(0)
        return said

    def on_exit() -> None:
        if link.broken is None and link.nccl_is_open:  # The GPU would wait for ever.
            link.lost(followers.ended())
            link.nccl.abort()

    _undo.callback(followers.close, 0)
    link = connecting.as_leader(followers)
    followers.on_exit = on_exit
    if "OMP_NUM_THREADS" not in os.environ:  # Torch's own default leaves hyperthreads out.
        _undo.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(1, min(processes.cores(), threads) // link.size))
    if world.has_gpu():
        _set_variable("NCCL_SOCKET_IFNAME", connecting.LOOPBACK)
        gpus.assign(0, link.size)
        _undo.callback(gpus.release)
    _install(link, on_failure)


def _take_over_ranks() -> None:
    """Under torchrun, or with every rank running: all but the first follow, and never return."""
    global _has_launcher
    startup.connect()
    agreement.check()
    link, _has_launcher = world.link(), True
    if dist.is_initialized():
        dist.destroy_process_group()
    _hide_rank_variables()
    if link.rank == 0:
        _install(link, lambda cause: "")
        return
    connecting.put_under_leader(link)
    Follower(link, lambda: None, is_leaders_child=False).follow()
    sys.exit(0)


def _install(link: Link, on_failure: Callable[[GlobalModeError], str]) -> None:
    global _leader
    _prepare_process()
    _forget_world()
    connecting.put_under_leader(link)
    _leader = Leader(link, on_failure)
    _undo.enter_context(torch_cuda.showing_one_device())
    _undo.callback(_uninstall, link)
    _undo.enter_context(commands.intercepted(_leader))


def _uninstall(link: Link) -> None:
    global _leader
    link.before_waiting = link.after_raising = lambda: None
    link.broken = link.broken or RankLostError("the followers have been stopped.")
    if link.nccl is not None:
        link.nccl.abort()
    _leader = None
    world.set_led_link(None)
    agreement.reset()
    _forget_world()


def _forget_world() -> None:
    """These have assumed how many ranks there are."""
    commands.forget_decisions()
    gradients.forget_specs()
    gathering.forget()


@functools.cache
def _prepare_process() -> None:
    derived.watch()
    signals.postpone_handlers()
    freshness.watch_exports()
    atexit.register(_at_exit)


def lend_followers(work: Any) -> None:
    assert _leader is not None
    _leader.lend(work)


def failure() -> GlobalModeError:
    """End the followers of a broken link, and say what became of them."""
    assert _leader is not None
    return _leader.explain_failure()


def reports() -> list[Any]:
    """What each follower has to report. This raises an error of theirs that the script has not read."""
    return [] if _leader is None or _leader.failure is not None else _leader.reports()


def _close() -> None:
    try:
        last_reports[:] = reports()
    finally:
        _undo.close()


def _gather_and_close() -> None:
    gathered = []
    if _leader is not None:
        with suppress(GlobalModeError):
            gradient_guards.finish()
        for tensor, *_ in replicas.living_tensors():
            with suppress(Exception):  # Its rows are lost, which it will say if it is used.
                if not replicas.is_at_hand(tensor):
                    commands.read(tensor, commands.Access.MEMORY)
                gathered.append(tensor)
    try:
        _close()
    finally:
        for tensor in gathered:
            replicas.relocate(tensor, 1)


def _at_exit() -> None:
    if world.is_child:
        return
    try:
        _close()
    except Exception as error:
        if not hasattr(sys, "last_value"):
            _fail_at_exit(error)


def _fail_at_exit(error: Exception) -> None:
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    print(
        f"globalmode: after the script's last read, {type(error).__name__}: {error}{notes}", file=sys.stderr
    )
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    os._exit(1)  # An exit handler has no other way to change the status.

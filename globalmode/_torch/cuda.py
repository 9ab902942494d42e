"""The private APIs behind CUDA's lazy start and NCCL."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_BOTH_BACKENDS = "cpu:gloo,cuda:nccl"


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Call now if CUDA has started, or else just before the program's first use of it."""
    torch.cuda._lazy_call(callback)


def queued_cuda_seed() -> int | None:
    """The seed that torch will give the current GPU once CUDA starts, if the program has set one."""
    calls = [call for call in torch.cuda._lazy_seed_tracker.get_calls() if call]
    return inspect.getclosurevars(calls[-1][0]).nonlocals.get("seed") if calls else None


def default_store() -> dist.Store:
    return c10d._get_default_store()


def private_nccl(name: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """An NCCL backend that torch does not list, so `destroy_process_group` spares it. It connects lazily."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout, options.global_ranks_in_group = timeout, list(range(size))
    options.group_name = name  # type: ignore[assignment]
    return dist.ProcessGroupNCCL(dist.PrefixStore(name, store), rank, size, options)


def add_nccl_to_default_group(timeout: timedelta) -> None:
    """Make a gloo default group what `init_process_group("cpu:gloo,cuda:nccl")` gives. No rank waits."""
    group, store = c10d._get_default_group(), default_store()
    backend = private_nccl(f"{group.group_name}-nccl", store, group.rank(), group.size(), timeout)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    c10d._world.pg_map[group] = (_BOTH_BACKENDS, store)  # New groups inherit this.
    c10d._world.pg_backend_config[group] = _BOTH_BACKENDS


def send_and_receive(
    group: Any, sends: Sequence[tuple[int, torch.Tensor]], receives: Sequence[tuple[int, torch.Tensor]]
) -> list[Any]:
    """`batch_isend_irecv`, which takes only groups that torch lists."""
    is_batched = getattr(group, "supports_coalescing", False)
    if is_batched:
        group._start_coalescing()
    works = [group.recv([data], peer, 0) for peer, data in receives]
    works += [group.send([data], peer, 0) for peer, data in sends]
    return [group._end_coalescing()] if is_batched else works


def has_listed_communicator() -> bool:
    """Whether any group that torch lists has connected over NCCL."""
    if not dist.is_nccl_available():
        return False
    cuda = torch.device("cuda")
    backends = [group._get_backend(cuda) for group in c10d._world.pg_map if cuda in group._device_types]
    return any(hasattr(backend, "_is_initialized") and backend._is_initialized() for backend in backends)


def abort_listed_groups() -> None:
    c10d._abort_process_group()


@contextmanager
def showing_one_device() -> Iterator[None]:
    """Trainer and Lightning start a parallelism of their own if they count several GPUs."""

    def at_most_one(count: Callable[[], int]) -> Callable[[], int]:
        @functools.wraps(count)
        def device_count() -> int:
            is_torchs = sys._getframe(1).f_globals is vars(torch.cuda)  # It checks indices by the count.
            return count() if is_torchs else min(count(), 1)

        vars(device_count)["true_count"] = count
        return device_count

    with ExitStack() as stack:
        for module in torch.cuda, torch.accelerator:
            stack.callback(setattr, module, "device_count", module.device_count)
            vars(module)["device_count"] = at_most_one(module.device_count)
        yield

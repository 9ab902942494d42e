"""NCCL among all ranks, set up by the first collective that has a use for it."""

import shutil
import socket
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import zip_longest

import torch
import torch.distributed as dist

from globalmode._torch.cuda import private_nccl, send_and_receive
from globalmode.comm import gpus, objects, startup, world
from globalmode.comm.link import Link, Message
from globalmode.comm.source_lines import caller
from globalmode.errors import GlobalModeError

STAGING_BYTES = 64 << 20
"""The GPU memory through which host memory passes."""
_BYTES_TO_CONNECT = 1 << 30  # NCCL allocates its buffers outside torch's cache.


def is_usable(link: Link) -> bool:
    """Whether every rank has NCCL and a GPU of its own. The first call is a collective."""
    if link.nccl is None and not link.nccl_is_ruled_out:
        everyone = objects.all_gather_object((_identity(), gpus.are_enough()))
        identities = [identity for identity, _ in everyone]
        link.nccl_is_ruled_out = None in identities or len(set(identities)) < link.size
        if not link.nccl_is_ruled_out:
            timeout = timedelta(seconds=max(link.timeout, startup.SHORTEST_START_TIMEOUT))
            link.nccl = private_nccl("globalmode-nccl", _store(link), link.rank, link.size, timeout)
        elif link.rank == 0 and None not in identities and all(are_enough for _, are_enough in everyone):
            gpus.warn_of_first_gpu()  # The launcher hides what other ranks say.
    return link.nccl is not None


def _store(link: Link) -> dist.Store:
    """Ranks that a leader started have none, so that a killed run on CPUs leaves no file behind."""
    if link.store is None:
        folder = None if link.rank else tempfile.mkdtemp(prefix="globalmode-")
        if folder is not None:
            weakref.finalize(link, shutil.rmtree, folder, ignore_errors=True)
        link.store = dist.FileStore(f"{objects.broadcast_object(folder)}/store", -1)
    return link.store


def _identity() -> tuple[str, str] | None:
    if not (dist.is_nccl_available() and world.device_type("cuda") == "cuda" and torch.cuda.is_available()):
        return None
    return socket.gethostname(), str(torch.cuda.get_device_properties(gpus.own()).uuid)


def _connect(link: Link) -> None:
    """NCCL connects during a group's first call, which every rank must therefore join."""
    if link.nccl_is_open:
        return
    if gpus.is_capturing():
        raise GlobalModeError(
            f"{caller()} is the first collective between GPUs, but NCCL cannot connect while a CUDA graph is "
            "being captured. Run the same code once before the capture."
        )
    token = torch.zeros(1, device=world.local_device("cuda"))
    with torch.cuda.device_of(token):
        link.nccl.allreduce([token]).wait()
    link.nccl_is_open = True


def transfer(link: Link, sends: Sequence[Message], receives: Sequence[Message]) -> None:
    """Move GPU memory, in order with the current stream. Every rank calls this."""
    for work in start_transfer(link, sends, receives):
        work.wait()


def start_transfer(link: Link, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
    """Waiting for the results holds up the current stream, and not the host."""
    _connect(link)
    if not (sends or receives):
        return []
    with torch.cuda.device_of((sends or receives)[0][1]):  # NCCL may hang under another current device.
        return send_and_receive(link.nccl, sends, receives)


def add_up(link: Link, tensor: torch.Tensor, for_leader: bool) -> dist.Work:
    _connect(link)
    with torch.cuda.device_of(tensor):
        work: dist.Work = link.nccl.reduce(tensor, 0) if for_leader else link.nccl.allreduce([tensor])
    return work


def relay(link: Link, sends: Sequence[Message], receives: Sequence[Message]) -> bool:
    """Move host memory by way of the GPUs, or return False if any rank cannot. Every rank calls this.

    Gloo's sockets are several times slower than an upload, NCCL and a download together.
    """
    if link.nccl_is_ruled_out:
        return False
    staging = _staging(link)
    if not all(objects.all_gather_object(staging is not None)) or not is_usable(link):
        return False
    assert staging is not None
    _connect(link)
    outboxes, inboxes = staging
    size = staging.shape[-1]
    for outgoing, incoming in zip_longest(_batches(sends, size), _batches(receives, size), fillvalue=()):
        uploads: dict[tuple[int, int], torch.Tensor] = {}  # A gather sends the same chunk to every peer.
        for (_, chunk), outbox in zip(outgoing, outboxes):
            if (key := (chunk.data_ptr(), len(chunk))) not in uploads:
                uploads[key] = outbox[: len(chunk)].copy_(chunk)
        arrivals = [(peer, inbox[: len(chunk)]) for (peer, chunk), inbox in zip(incoming, inboxes)]
        transfer(link, [(peer, uploads[chunk.data_ptr(), len(chunk)]) for peer, chunk in outgoing], arrivals)
        for (_, chunk), (_, arrival) in zip(incoming, arrivals):
            chunk.copy_(arrival)
    return True


def _staging(link: Link) -> torch.Tensor | None:
    """An outbox and an inbox for each peer, if the program uses its GPU anyway and that has room."""
    if not torch.cuda.is_initialized() or gpus.is_capturing() or world.device_type("cuda") != "cuda":
        return None
    device = world.local_device("cuda")
    if link.nccl_is_open or torch.cuda.mem_get_info(device)[0] >= _BYTES_TO_CONNECT:
        size = STAGING_BYTES // (2 * len(link.peers)) // 256 * 256
        with suppress(torch.OutOfMemoryError):
            return torch.empty(2, len(link.peers), size, dtype=torch.uint8, device=device)
    return None


def _batches(messages: Sequence[Message], size: int) -> list[list[Message]]:
    """Each batch has the next chunk of each peer, so the two ends of a message agree on its batch."""
    chunks: dict[int, list[Message]] = defaultdict(list)
    for peer, data in messages:
        chunks[peer] += [(peer, chunk) for chunk in data.split(size)]
    return [list(filter(None, each)) for each in zip_longest(*chunks.values())]

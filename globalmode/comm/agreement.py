"""Catching ranks that disagree.

Each rank keeps a running digest of what it did. The digest rides in the round that opens every collective,
so all ranks see a difference at the same moment, before any of them uses the payload.
"""

import hashlib
import os
import pickle
import sys
import threading
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from threading import get_ident
from typing import NoReturn

import torch

from globalmode import _torch
from globalmode.comm import mismatch, world
from globalmode.comm.fingerprints import Sketches, checksum
from globalmode.comm.link import Header, Link, from_bytes
from globalmode.comm.mismatch import Account, Note
from globalmode.comm.source import Source, caller
from globalmode.errors import GlobalModeError, RankMismatchError

Bodies = Mapping[int, Sequence[torch.Tensor]]

_KEPT_NOTES = 1024  # Of the first since the ranks agreed, and as many of the latest.
_EXIT_PATIENCE = 3.0
# In place of a count of sketches, these mark a rank's last message.
_FINISHED, _FAILED = -1, -2

_digest = 0
_thread = threading.main_thread().ident
_first_notes: list[Note] = []
_last_notes: deque[Note] = deque(maxlen=_KEPT_NOTES)
_sketches = Sketches()
_unsettled: Callable[[], None] | None = None
_has_left = False


def fold(digest: int) -> None:
    """Fold in a digest that `note` returned earlier. Other threads interleave freely, so they don't count."""
    global _digest
    if get_ident() == _thread:
        _digest = hash((_digest, digest))


def fold_call(digest: int | None, stamps: list[int]) -> None:
    """`fold`, unless `note` has just done that, and then the stamps of a call's operands."""
    global _digest
    if get_ident() == _thread:
        _digest = hash((_digest if digest is None else hash((_digest, digest)), *stamps))


def stamp() -> int:
    """A mark for a tensor made now, equal on all ranks, that tells it from others of the same form."""
    return _digest if get_ident() == _thread else 0


def note(text: str) -> int:
    """Fold in `text`, log it with the user's line in case ranks differ, and return its digest."""
    digest = _digest_of(text)
    _log(digest, text, is_tensor=False)
    return digest


def note_tensor(tensor: torch.Tensor, what: str) -> None:
    """Fold in a plain tensor's values. This never waits for an accelerator."""
    if world.world_size() == 1 or get_ident() != _thread or world.in_worker():
        return
    with _torch.no_torch_function():
        tensor = tensor.detach()
        text = f"{what}, {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized) and tensor.numel():
            if tensor.is_cpu:
                text += f" with checksum {checksum(tensor):08x}"
            elif not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                _sketches.add(tensor, text, caller())
    _log(_digest_of(text), text, is_tensor=True)


@contextmanager
def muted() -> Iterator[None]:
    """Nothing that happens here counts: it is a rehearsal, which other ranks may hold at another time."""
    global _thread
    if get_ident() != _thread:  # This thread does not count anyway, and must not mute the one that does.
        yield
        return
    thread, _thread = _thread, None
    try:
        yield
    finally:
        _thread = thread


def check() -> None:
    """Compare with the other ranks now. If they differ, every rank raises `RankMismatchError`."""
    if world.world_size() > 1:
        with _torch.no_torch_function():
            meet(world.link(), "a check that the ranks agree", {}, may_wait=True)


def reset() -> None:
    """Start afresh, in the thread that will run the collectives. All ranks must do so together."""
    global _digest, _thread, _sketches, _unsettled
    link = world.started()
    _digest, _sketches, _unsettled = 0, Sketches(), None
    _thread = get_ident() if link is None else link.thread
    _forget_notes()


# Rounds


def meet(
    link: Link,
    doing: str,
    bodies: Bodies,
    *,
    source: Source | None = None,
    may_wait: bool = False,
    read: Callable[[], None] | None = None,
) -> None:
    """Run the round that opens a collective, and raise unless all ranks are `doing` the same.

    If `source` is given, they must also be on the same line. `may_wait` says that the accelerator is being
    waited for anyway. `read` takes the bodies out of the link, and is called only if the ranks agree.
    """
    settle()
    _conclude(link, _open(link, doing, bodies, source, may_wait), doing, source, read)


def meet_later(link: Link, doing: str, then: Callable[[], None]) -> None:
    """Open a round without waiting for slower ranks. `then` runs once it is settled, if they agree."""
    global _unsettled
    settle()
    source = caller()
    header = _open(link, doing, {}, source, may_wait=False)
    _unsettled = lambda: _conclude(link, header, doing, source, then)  # noqa: E731
    if not link.absent():
        settle()


def settle() -> None:
    """Finish the round that `meet_later` left open, if any."""
    global _unsettled
    conclude, _unsettled = _unsettled, None
    if conclude is not None:
        conclude()


def _signature(doing: str, source: Source | None) -> int:
    return hash((_digest, _digest_of(doing), 0 if source is None else _digest_of_line(source)))


def _open(link: Link, doing: str, bodies: Bodies, source: Source | None, may_wait: bool) -> Header:
    header = Header(_signature(doing, source), _sketches.advance(may_wait), 0)
    link.post(header.digest, header.ready, bodies)
    return header


def _conclude(
    link: Link, own: Header, doing: str, source: Source | None, read: Callable[[], None] | None
) -> None:
    headers = link.collect()
    ready = own.ready
    for peer in link.peers:
        header = headers.get(peer)
        if header is None or header.digest != own.digest or header.ready < 0:
            _disagree(link, headers, _account(doing, source or caller()))
        ready = min(ready, header.ready)
    if own.digest == _signature(doing, source):  # Nothing was noted while the round stood open.
        _forget_notes()
    if read is not None:
        read()
    if ready:
        _compare_sketches(link, ready)


def _disagree(link: Link, headers: Mapping[int, Header], own: Account) -> NoReturn:
    """Every rank that is still running has seen the same headers, and so comes here in the same round."""
    last_words = {peer: _read_account(link, peer) for peer, h in headers.items() if h.ready < 0}
    for peer in sorted(last_words):
        if headers[peer].ready == _FAILED:
            raise link.lost([peer], f"stopped with {last_words[peer].doing}")
    if gone := [peer for peer in link.peers if peer not in headers]:
        raise link.lost(sorted(gone))
    accounts = _swap_accounts(link, own, [peer for peer in link.peers if peer not in last_words])
    error = RankMismatchError(mismatch.explain(accounts | last_words))
    if last_words:
        link.broken = error
    reset()
    raise error


def _swap_accounts(link: Link, own: Account, peers: Sequence[int]) -> dict[int, Account]:
    """A round that needs no check, since all of `peers` have just seen the ranks disagree."""
    link.post(0, 0, _bodies(link, own))
    return {link.rank: own} | {peer: _read_account(link, peer) for peer in link.collect(peers)}


def _bodies(link: Link, account: Account) -> Bodies:
    """The account for every peer, without as many notes from its middle as it takes to fit a round."""
    while len(data := zlib.compress(pickle.dumps(account), 1)) > link.room:
        notes, keep = account.notes, len(account.notes) // 3
        account = Account(account.doing[:300], account.source, notes[:keep] + notes[len(notes) - keep :])
    return dict.fromkeys(link.peers, (from_bytes(data),))


def _read_account(link: Link, peer: int) -> Account:
    account: Account = pickle.loads(zlib.decompress(link.body(peer)))
    return account


def _compare_sketches(link: Link, count: int) -> None:
    own, _sketches.ready = _sketches.ready[:count], _sketches.ready[count:]
    data = pickle.dumps(own)
    link.post(0, 0, link.wrap(data))
    if gone := set(link.peers) - set(link.collect()):
        raise link.lost(sorted(gone))
    others = link.unwrap(data, link.peers)
    everyone = [pickle.loads(others.get(rank, data)) for rank in range(link.size)]
    for entries in zip(*everyone):
        if not all(entries[0][0].is_close(sketch) for sketch, _, _ in entries):
            reset()
            raise RankMismatchError(mismatch.explain_values([entry[1:] for entry in entries]))


# The end of the program


def check_at_exit() -> None:
    """Leave a last message for the other ranks, and make the exit status non-zero if they disagree."""
    try:
        leave(getattr(sys, "last_value", None))
    except GlobalModeError as error:
        print(f"globalmode.{type(error).__name__}: {error}", file=sys.stderr)
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        os._exit(1)  # An exit handler has no other way to change the status.


def leave(failure: BaseException | None = None) -> None:
    """Tell the other ranks that this one has ended, well or by `failure`. Only the first call counts.

    A rank that ended well waits a moment for the others and raises `RankMismatchError` if they differ.
    It need not wait for a rank that is still busy: that rank will find the message and do the comparing.
    """
    global _has_left
    link = world.started()
    if link is None or link.broken is not None or _has_left:
        return
    _has_left = True
    with _torch.no_torch_function():
        if failure is None:
            _finish(link)
        elif not link.is_in_round:
            summary = traceback.format_exception_only(failure)[0].splitlines()[0]
            link.post(0, _FAILED, _bodies(link, Account(summary, None, [])))


def _finish(link: Link) -> None:
    settle()
    if _sketches.outstanding:
        meet(link, "the end of the program", {}, may_wait=True)
    own, digest = _account("the end of the program", None), hash((_digest, _FINISHED))
    link.post(digest, _FINISHED, _bodies(link, own))
    deadline = time.monotonic() + _EXIT_PATIENCE
    while (absent := link.absent()) and time.monotonic() < deadline:
        time.sleep(0.002)
    headers = link.collect([peer for peer in link.peers if peer not in absent])
    if any(h.ready == _FAILED for h in headers.values()) or all(h.digest == digest for h in headers.values()):
        return
    accounts = {peer: _read_account(link, peer) for peer, h in headers.items() if h.ready == _FINISHED}
    running = [peer for peer in headers if peer not in accounts]
    # Ranks that are still running give their accounts only once everyone has arrived.
    accounts |= {link.rank: own} if absent else _swap_accounts(link, own, running)
    raise RankMismatchError(mismatch.explain(accounts))


# The log


def _log(digest: int, text: str, is_tensor: bool) -> None:
    if get_ident() == _thread:
        notes = _first_notes if len(_first_notes) < _KEPT_NOTES else _last_notes
        notes.append(Note(_digest, digest, text[:300], caller(), is_tensor))
        fold(digest)


def _account(doing: str, source: Source | None) -> Account:
    return Account(doing, source, [*_first_notes, *_last_notes])


def _forget_notes() -> None:
    _first_notes.clear()
    _last_notes.clear()


@lru_cache(maxsize=1024)
def _digest_of(text: str) -> int:
    """Unlike `hash`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())


@lru_cache(maxsize=1024)
def _digest_of_line(source: Source) -> int:
    # Machines may keep the same program in different folders.
    return _digest_of(f"{os.path.basename(source.file)}:{source.line}")

"""Rounds: each rank sends every other one short message, with its digest or an exception."""

import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import torch

from globalmode import _torch
from globalmode.comm import world
from globalmode.comm.agreement import digest, exceptions, mismatch
from globalmode.comm.agreement.mismatch import Account
from globalmode.comm.link import Header, Link, from_bytes
from globalmode.comm.source_lines import SourceLine, caller
from globalmode.errors import GlobalModeError, RankMismatchError

Bodies = Mapping[int, Sequence[torch.Tensor]]

# `Header.ready` usually counts sketches. These values say instead that the rank has ended well, has ended
# with an error, or is sending an exception for all to raise.
FINISHED, FAILED, RAISED = -1, -2, -3
_LAST_MESSAGES = (FINISHED, FAILED)

_unsettled: Callable[[], None] | None = None
_errors_shared = 0
unheard: Exception | None = None
"""An error that this rank's rows raised after other ranks had ended."""
has_announced = False
"""Whether this follower has an error that its leader has yet to hear of."""


def errors_shared() -> int:
    """How often `raise_everywhere` has stopped the ranks, which may each have been at another op."""
    return _errors_shared


def check() -> None:
    """Compare with the other ranks now. If they differ, every rank raises `RankMismatchError`."""
    if world.world_size() > 1:
        with _torch.no_torch_function():
            meet(world.link(), "a check that the ranks agree", {}, may_wait=True)


def raise_everywhere(error: Exception) -> NoReturn:
    """Raise an error from work that only some ranks do. The others raise it at their next round.

    If several ranks fail, all raise the error of the first, whose rows one process would have reached first.
    """
    if not digest.is_in_step() or isinstance(error, GlobalModeError) or exceptions.is_shared(error):
        raise error
    raise announce(error)


def announce(error: Exception) -> Exception:
    """Open a round with an error, and return the one that this rank is to raise.

    A follower does not wait for the round. Its leader may go on for long, and must be able to send commands.
    """
    global _unsettled, has_announced
    link = world.link()
    with _torch.no_torch_function():
        settle()
        link.post(0, RAISED, dict.fromkeys(link.peers, (from_bytes(exceptions.pack(error, link.room)),)))
        if not (world.is_led and link.rank):
            link.after_raising()
            return _hear_others(link, error)

    def hear_later() -> None:
        raise _hear_others(link, error)

    _unsettled, has_announced = hear_later, True
    return exceptions.mark_shared(error)


def _hear_others(link: Link, error: Exception) -> Exception:
    global unheard, has_announced
    headers, has_announced = link.collect(), False
    if ended := [peer for peer in link.peers if peer not in headers or headers[peer].ready in _LAST_MESSAGES]:
        link.lost(ended)
        unheard = error
        return error
    return _first_error(link, headers, error)


def reset() -> None:
    """Start afresh, in the thread that will run the collectives. All ranks must do so together."""
    global _unsettled, unheard
    _unsettled = unheard = None
    digest.restart()


def share(link: Link, doing: str, data: bytes | None) -> dict[int, bytes]:
    """Send `data` to every peer, and return what the peers sent."""
    shared: dict[int, bytes] = {}
    with _torch.no_torch_function():
        meet(link, doing, link.wrap(data), read=lambda: shared.update(link.unwrap(data, link.peers)))
    return shared


def cast_vote(choice: int) -> Callable[[], bool]:
    """Send a number to all ranks. The result waits for theirs, and tells whether all are the same."""
    global _unsettled
    link, own, doing = world.link(), choice.to_bytes(8, signed=True), "a call of a module"
    others: list[bytes] = []
    settle()
    header = _open(link, doing, dict.fromkeys(link.peers, (from_bytes(own),)), None, may_wait=False)
    _unsettled = partial(
        _conclude, link, header, doing, None, lambda: others.extend(map(link.body, link.peers))
    )

    def is_unanimous() -> bool:
        settle()
        return others == [own] * len(link.peers)

    return is_unanimous


def meet(
    link: Link,
    doing: str,
    bodies: Bodies,
    *,
    source: SourceLine | None = None,
    may_wait: bool = False,
    read: Callable[[], None] | None = None,
) -> None:
    """Run the round that opens a collective, and raise unless all ranks are `doing` the same.

    If `source` is given, they must also be on the same line. `may_wait` says that the accelerator is being
    waited for anyway. `read` takes the bodies out of the link, and is called only if the ranks agree.
    """
    settle()
    _conclude(link, _open(link, doing, bodies, source, may_wait), doing, source, read)


def meet_later(
    link: Link, doing: str, then: Callable[[], None], bodies: Bodies | None = None, may_wait: bool = False
) -> None:
    """Open a round without waiting for slower ranks. `then` runs once it is settled, if they agree."""
    global _unsettled
    settle()
    source = caller()
    header = _open(link, doing, bodies or {}, source, may_wait)
    _unsettled = partial(_conclude, link, header, doing, source, then)
    if not link.absent():
        settle()


def meet_neighbours(
    link: Link, doing: str, then: Callable[[Sequence[int]], None], bodies: Bodies, neighbours: Sequence[int]
) -> None:
    """As `meet_later`, with no message to the other ranks. `then` is given the neighbours that agree.

    Their ranks must differ from this one's by 1. Ranks that disagree can then not wait for each other in a
    circle. A rank that sees anything amiss goes on to a round of all, which its other neighbour sees in turn.
    """
    global _unsettled
    settle()
    source = caller()
    signature = digest.signature(doing, source)
    link.post(signature, 0, bodies, neighbours)

    def conclude() -> None:
        headers = link.collect_from(neighbours)
        then(agreeing := [p for p, h in headers.items() if h.signature == signature and not h.is_for_all])
        if len(agreeing) == len(neighbours):
            return
        if world.is_led and (gone := sorted(set(neighbours) - set(headers))):
            raise link.lost(gone)
        for peer in sorted(peer for peer, header in headers.items() if header.ready == RAISED):
            raise announce(exceptions.unpack(link.body(peer), peer))
        link.post(signature, 0, {})
        _disagree(link, link.collect(), digest.account(doing, source))

    _unsettled = conclude
    if not link.absent(neighbours):
        settle()


def settle() -> None:
    """Finish the round that was left open, if any."""
    global _unsettled
    conclude, _unsettled = _unsettled, None
    if conclude is not None:
        conclude()


def _open(link: Link, doing: str, bodies: Bodies, source: SourceLine | None, may_wait: bool) -> Header:
    header = Header(digest.signature(doing, source), digest.sketches.advance(may_wait), 0)
    link.post(header.signature, header.ready, bodies)
    return header


def _conclude(
    link: Link, own: Header, doing: str, source: SourceLine | None, read: Callable[[], None] | None
) -> None:
    headers = link.collect()
    ready = own.ready
    for peer in link.peers:
        header = headers.get(peer)
        if header is None or header.signature != own.signature or header.ready < 0:
            _disagree(link, headers, digest.account(doing, source or caller()))
        ready = min(ready, header.ready)
    if own.signature == digest.signature(doing, source):  # Nothing was noted while the round stood open.
        digest.forget_notes()
    if read is not None:
        read()
    if ready:
        _compare_sketches(link, ready)


def _disagree(link: Link, headers: Mapping[int, Header], own: Account) -> NoReturn:
    """Every rank that is still running has seen the same headers, and so comes here in the same round."""
    ended = {peer: read_account(link, peer) for peer, h in headers.items() if h.ready in _LAST_MESSAGES}
    for peer in sorted(ended):
        if headers[peer].ready == FAILED:
            raise link.lost([peer], f"stopped with {ended[peer].doing}")
    if gone := [peer for peer in link.peers if peer not in headers]:
        raise link.lost(sorted(gone))
    if any(header.ready == RAISED for header in headers.values()):
        raise link.lost(sorted(ended)) if ended else _first_error(link, headers)
    accounts = swap_accounts(link, own, [peer for peer in link.peers if peer not in ended])
    error = RankMismatchError(mismatch.explain(accounts | ended))
    if ended:
        link.broken = error
    reset()
    raise error


def _first_error(link: Link, headers: Mapping[int, Header], own: Exception | None = None) -> Exception:
    global _errors_shared
    _errors_shared += 1
    reset()
    first = min((peer for peer, header in headers.items() if header.ready == RAISED), default=link.size)
    return exceptions.mark_shared(
        own if own is not None and link.rank < first else exceptions.unpack(link.body(first), first)
    )


def swap_accounts(link: Link, own: Account, peers: Sequence[int]) -> dict[int, Account]:
    """A round that needs no check, since all of `peers` have just seen the ranks disagree."""
    link.post(0, 0, bodies_of(link, own))
    return {link.rank: own} | {peer: read_account(link, peer) for peer in link.collect(peers)}


def bodies_of(link: Link, account: Account) -> Bodies:
    """The account for every peer, without as many notes from its middle as it takes to fit a round."""
    while len(data := zlib.compress(pickle.dumps(account), 1)) > link.room:
        notes, keep = account.notes, len(account.notes) // 3
        account = Account(account.doing[:300], account.source, notes[:keep] + notes[len(notes) - keep :])
    return dict.fromkeys(link.peers, (from_bytes(data),))


def read_account(link: Link, peer: int) -> Account:
    account: Account = pickle.loads(zlib.decompress(link.body(peer)))
    return account


def _compare_sketches(link: Link, count: int) -> None:
    own, digest.sketches.ready = digest.sketches.ready[:count], digest.sketches.ready[count:]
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

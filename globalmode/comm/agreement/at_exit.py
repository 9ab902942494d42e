"""The last comparison, when a rank's program ends."""

import os
import sys
import time
import traceback

from globalmode import _torch
from globalmode.comm import world
from globalmode.comm.agreement import digest, exceptions, mismatch, rounds
from globalmode.comm.agreement.mismatch import Account
from globalmode.comm.agreement.rounds import (
    FAILED,
    FINISHED,
    RAISED,
    bodies_of,
    meet,
    read_account,
    settle,
    swap_accounts,
)
from globalmode.comm.link import Link
from globalmode.errors import GlobalModeError, RankMismatchError

_PATIENCE = 3.0  # seconds

_has_left = False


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
    link = None if world.is_led else world.started()
    if link is not None and rounds.unheard is not None and failure is None and not _has_left:
        _has_left = True
        raise _too_late(link.rank, rounds.unheard)
    if link is None or link.broken is not None or _has_left:
        return
    _has_left = True
    with _torch.no_torch_function():
        if failure is None:
            _finish(link)
        elif not link.is_in_round:
            summary = traceback.format_exception_only(failure)[0].splitlines()[0]
            link.post(0, FAILED, bodies_of(link, Account(summary, None, [])))


def _finish(link: Link) -> None:
    settle()
    if digest.sketches.outstanding:
        meet(link, "the end of the program", {}, may_wait=True)
    own, last = digest.account("the end of the program", None), digest.signature("having ended")
    link.post(last, FINISHED, bodies_of(link, own))
    deadline = time.monotonic() + _PATIENCE
    while (absent := link.absent()) and time.monotonic() < deadline:
        time.sleep(0.002)
    headers = link.collect([peer for peer in link.peers if peer not in absent])
    for peer in sorted(peer for peer, header in headers.items() if header.ready == RAISED):
        raise _too_late(peer, exceptions.unpack(link.body(peer), peer))
    if any(h.ready == FAILED for h in headers.values()) or all(h.signature == last for h in headers.values()):
        return
    accounts = {peer: read_account(link, peer) for peer, h in headers.items() if h.ready == FINISHED}
    running = [peer for peer in headers if peer not in accounts]
    # Ranks that are still running give their accounts only once everyone has arrived.
    accounts |= {link.rank: own} if absent else swap_accounts(link, own, running)
    raise RankMismatchError(mismatch.explain(accounts))


def _too_late(rank: int, error: Exception) -> GlobalModeError:
    return RankMismatchError(
        f"the rows of rank {rank} raised {error!r}, but the other ranks read nothing after that and went on "
        "to the end of the program. Read the result, as with .item(), where the error is to be caught."
    )

"""Catching ranks that disagree.

Each rank keeps a running `digest` of the commands that it was given. The digest is sent in the round that
opens every collective (`rounds`), so all ranks see a difference at the same moment, before any of them uses
the payload. `at_exit` compares once more when the program ends, and `mismatch` words the error.
"""

from globalmode.comm.agreement.at_exit import check_at_exit, leave
from globalmode.comm.agreement.digest import (
    fold,
    fold_call,
    is_in_step,
    muted,
    note,
    note_tensor,
    restarts,
    stamp,
)
from globalmode.comm.agreement.rounds import (
    announce,
    cast_vote,
    check,
    errors_shared,
    meet,
    meet_later,
    meet_neighbours,
    raise_everywhere,
    reset,
    settle,
    share,
)

__all__ = [
    "announce",
    "cast_vote",
    "check",
    "check_at_exit",
    "errors_shared",
    "fold",
    "fold_call",
    "is_in_step",
    "leave",
    "meet",
    "meet_later",
    "meet_neighbours",
    "muted",
    "note",
    "note_tensor",
    "raise_everywhere",
    "reset",
    "restarts",
    "settle",
    "share",
    "stamp",
]

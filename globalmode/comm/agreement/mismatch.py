"""Putting into words how ranks came to disagree. Digests have already decided that they do."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from globalmode.comm.link import named
from globalmode.comm.source_lines import SourceLine

_CURE_FOR_VALUES = (
    "A plain tensor counts as broadcast, so it must be equal on all ranks. Pass it (or its module) through "
    "gm.to_global(), which takes the first rank's value, or through gm.from_local() if each rank holds a "
    "piece. A model built before the ranks start needs a seed."
)
_CURE_FOR_CONTROL = (
    "Every rank must run the same operations on global tensors, with the same arguments. Reading one "
    "(print, item, numpy, save) counts: to use a value on one rank, call gm.gather() on all ranks first. "
    "Data that differs between ranks (a process id, a clock) must enter through gm.to_global() or "
    "gm.from_local(). A model that one rank calls alone belongs under global_mode(False)."
)


class Note(NamedTuple):
    """Something that a rank did, with the digest before it and the hash that it added."""

    before: int
    text_hash: int
    text: str
    source: SourceLine
    is_tensor: bool


class Account(NamedTuple):
    """A rank's side of the story: where it is now, and its notes since the ranks last agreed."""

    doing: str
    source: SourceLine | None
    notes: list[Note]


def explain(accounts: Mapping[int, Account]) -> str:
    lines = ["the ranks are not running the same program."]
    fork = _first_difference(accounts)
    if fork:
        lines += ["They first differ here:"]
        lines += _by_rank((rank, f"{note.source}: {note.text}") for rank, note in fork.items())
    now = {rank: f"{a.source}: {a.doing}" if a.source else a.doing for rank, a in accounts.items()}
    if len({account.doing for account in accounts.values()}) == 1 and not fork:
        lines += ["They came here from different lines, or after different operations or values:"]
    else:
        lines += ["They are now at:"]
    lines += _by_rank(now.items())
    if not fork and any(account.notes for account in accounts.values()):
        lines += ["Their last noted calls:"]
        last = {rank: account.notes[-1] for rank, account in accounts.items() if account.notes}
        lines += _by_rank((rank, f"{note.source}: {note.text}") for rank, note in last.items())
    is_values = len(fork) > 1 and all(note.is_tensor for note in fork.values())
    return "\n".join([*lines, _CURE_FOR_VALUES if is_values else _CURE_FOR_CONTROL])


def explain_values(tensors: Sequence[tuple[str, SourceLine]]) -> str:
    """For a tensor whose sketches differ, given each rank's name and line for it."""
    places = _by_rank((rank, f"{source}: {what}") for rank, (what, source) in enumerate(tensors))
    return "\n".join(["a plain tensor has different values on different ranks:", *places, _CURE_FOR_VALUES])


def _first_difference(accounts: Mapping[int, Account]) -> dict[int, Note]:
    """Each rank's note where they first differ.

    A rank that has a call cached hashes it without a note, so notes are matched by the digest before them.
    """
    by_digest: dict[int, dict[int, Note]] = defaultdict(dict)
    for rank, account in accounts.items():
        for note in account.notes:
            by_digest[note.before][rank] = note
    for notes in by_digest.values():
        if len({note.text_hash for note in notes.values()}) > 1:
            return notes
    return {}


def _by_rank(entries: Iterable[tuple[int, str]]) -> list[str]:
    """One line for each distinct entry, with the ranks that share it."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(entries):
        ranks[text].append(rank)
    return [f"  {named(group)}: {text}" for text, group in list(ranks.items())[:16]]

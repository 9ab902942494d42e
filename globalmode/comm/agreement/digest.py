"""The running digest of what this rank was asked to do, and the notes that explain it to the user."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import get_ident

import torch

from globalmode import _torch
from globalmode.comm import world
from globalmode.comm.agreement.checksums import Sketches, checksum
from globalmode.comm.agreement.mismatch import Account, Note
from globalmode.comm.source_lines import SourceLine, caller

_KEPT_NOTES = 1024  # Of the first since the ranks agreed, and as many of the latest.

_digest = 0
_thread = threading.main_thread().ident
_is_muted = False
_restarts = 0
_NoteFields = tuple[int, int, str, SourceLine, bool]  # A bare tuple is quicker to make.
_first_notes: list[_NoteFields] = []
_last_notes: deque[_NoteFields] = deque(maxlen=_KEPT_NOTES)
sketches = Sketches()


def fold(value: int) -> None:
    """Add a stamp or a hash to the digest. Other threads have no fixed order, and are left out."""
    global _digest
    if get_ident() == _thread:
        _digest = hash((_digest, value))


def fold_call(call_hash: int | None, stamps: list[int]) -> None:
    """Add a call's hash and its operands' stamps to the digest. Give no hash if `note` has just added it."""
    global _digest
    if get_ident() == _thread:
        _digest = hash((_digest if call_hash is None else hash((_digest, call_hash)), *stamps))


def stamp() -> int:
    """A mark for a tensor made now, equal on all ranks, that tells it from others of the same spec."""
    return _digest if get_ident() == _thread else 0


def note(text: str) -> int:
    """Fold in `text`, log it with the user's line in case ranks differ, and return its hash."""
    text_hash = _hash_of(text)
    _log(text_hash, text, is_tensor=False)
    return text_hash


def note_tensor(tensor: torch.Tensor, what: str) -> None:
    """Fold in a plain tensor's values. This never waits for an accelerator."""
    if world.world_size() == 1 or get_ident() != _thread or world.in_worker():
        return
    with _torch.unseen():
        is_weight, tensor = isinstance(tensor, torch.nn.Parameter), tensor.detach()
        text = f"{what}, {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized) and tensor.numel():
            if tensor.is_cpu:
                text += f" with checksum {checksum(tensor):08x}"
            elif not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                sketches.add(tensor, text, caller(), is_weight)
    _log(_hash_of(text), text, is_tensor=True)


@contextmanager
def muted() -> Iterator[None]:
    """Leave the digest as it is, for work such as compiling, which each rank does in its own time."""
    global _thread, _is_muted
    if get_ident() != _thread and not world.is_led:  # It must not mute the thread that counts.
        yield
        return
    before, _thread, _is_muted = (_thread, _is_muted), None, True
    try:
        yield
    finally:
        _thread, _is_muted = before


def is_in_step() -> bool:
    """Whether other ranks are making the same call: it is not `muted`, nor in another thread or process."""
    link = world.started()
    if link is None or link.broken is not None:
        return False
    return not _is_muted if world.is_led else get_ident() == _thread


def begin_command(number: int) -> None:
    """Under a leader no thread counts and nothing is hashed: the command's number stands for the digest."""
    global _digest
    _digest = number


def restart() -> None:
    global _digest, _restarts, _thread, sketches
    link = world.started()
    _restarts += 1
    _digest, sketches = 0, Sketches()
    _thread = get_ident() if link is None else link.thread
    forget_notes()


def restarts() -> int:
    """It changes whenever the ranks start afresh, as after an error that found them at different ops."""
    return _restarts


def signature(doing: str, source: SourceLine | None = None) -> int:
    """The digest so far, together with what this rank is about to do, and on which line."""
    return hash((_digest, _hash_of(doing), 0 if source is None else _hash_of_line(source)))


def _log(text_hash: int, text: str, is_tensor: bool) -> None:
    global _digest
    if get_ident() == _thread:
        notes = _first_notes if len(_first_notes) < _KEPT_NOTES else _last_notes
        notes.append((_digest, text_hash, text[:300], caller(), is_tensor))
        _digest = hash((_digest, text_hash))


def account(doing: str, source: SourceLine | None) -> Account:
    return Account(doing, source, [Note(*fields) for fields in (*_first_notes, *_last_notes)])


def forget_notes() -> None:
    _first_notes.clear()
    _last_notes.clear()


@lru_cache(maxsize=1024)
def _hash_of(text: str) -> int:
    """Unlike `hash`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())


@lru_cache(maxsize=1024)
def _hash_of_line(source: SourceLine) -> int:
    # Machines may keep the same program in different folders.
    return _hash_of(f"{os.path.basename(source.file)}:{source.line}")

"""Carrying an exception from the rank that met it to the others."""

import pickle

_MARK = "_globalmode_shared"
_ORIGIN = "This error arose in the rows of rank"


def pack(error: Exception, room: int) -> bytes:
    """At most `room` bytes, from which `unpack` makes the error, or else its nearest base that pickles."""
    text = str(error)[: room // 8]
    for kind in (None, *type(error).__mro__):
        try:
            data = pickle.dumps(error if kind is None else kind(text))
            pickle.loads(data)
        except Exception:
            continue
        if len(data) <= room:
            break
    return data


def unpack(data: bytes, rank: int) -> Exception:
    error: Exception = pickle.loads(data)
    if not any(note.startswith(_ORIGIN) for note in getattr(error, "__notes__", ())):  # It was passed on.
        error.add_note(f"{_ORIGIN} {rank}, at or before this line.")
    return error


def mark_shared(error: Exception) -> Exception:
    vars(error)[_MARK] = True
    return error


def is_shared(error: Exception) -> bool:
    """Whether all ranks are raising this error already."""
    return _MARK in vars(error)

"""What the agreement check hashes of a call: its function, its arguments, and which tensors they are."""

from globalmode.comm import agreement
from globalmode.tensor.cache_keys import Call
from globalmode.tensor.spec import TensorSpec, describe
from globalmode.tensor.view_geometry import ViewGeometry


def hash_new_call(call: Call) -> int | None:
    """Add the first call with this key to the digest, and keep its text for the error if ranks differ.

    Returns the hash for later calls to add, or None if one rank may make the call alone.
    """
    if not _needs_all_ranks(call):
        return None
    call_hash = agreement.note(_text(call))
    agreement.fold_call(None, call.stamps)
    return call_hash


def _needs_all_ranks(call: Call) -> bool:
    """False if the call only reads broadcast tensors, and has no integer argument such as an index.

    One rank alone may make such a call, for example to save a tensor.
    """
    entries = [entry.spec if isinstance(entry, ViewGeometry) else entry for entry in call.arguments]
    return call.traits.writes_first or not all(
        entry.layout.is_broadcast if isinstance(entry, TensorSpec) else type(entry) is not int
        for entry in entries
    )


def _text(call: Call) -> str:
    """The call in words that are the same on all ranks that agree."""
    words = []
    for entry in call.arguments:
        if isinstance(entry, ViewGeometry):
            # A result may be a view where it was made op by op, and a base where the call was cached.
            words.append(f"{entry.spec} at {entry.offset}" if entry.offset else str(entry.spec))
        elif isinstance(entry, tuple):
            words.append(describe(*entry[:2]))
        elif isinstance(entry, TensorSpec | int | str):
            words.append(str(entry))
    return f"{call.traits.name}({', '.join(words)})"

"""The gathered copy of a small tensor that is read again and again, such as a sampler's schedule.

A read that finds the copy moves no values, so all ranks have to find it or miss it together. Its state
therefore changes only with what every rank does: a read that communicates, a write, or an error.

    first read    as for any tensor
    second read   gathers the whole base and keeps it, on a leader alone while only it reads
    later reads   the ranks tell each other whether the copy still holds, in one short message on the host.
                  Under a leader, whose followers call nothing by themselves, only the first of them does

The copy assumes that the values have not changed. They can change in these ways:

- The engine writes to the tensor or to a view of it. `GlobalStorage.written` drops the copy.
- The user writes to a piece, from `to_local` or `from_local`. Such a tensor keeps no copy. One rank alone may
  have called `to_local`, at any time, which is why the ranks ask each other.
- The user writes to the plain tensor that this one mirrors. Each use compares their bytes. That would make
  the host wait for an accelerator, so a mirror there keeps no copy.
- An error stops the ranks at different ops. A copy is not used once the ranks have started afresh.

A copy has at most `SMALL_BYTES`, and lives no longer than its tensor. Readers get clones of it.
"""

import torch
from torch import Tensor

from globalmode.boxing import plan
from globalmode.comm import agreement, world
from globalmode.layouts import Layout, Placement
from globalmode.tensor.resharding import reshard
from globalmode.tensor.sharding import Sharding, all_ranks
from globalmode.tensor.spec import TensorSpec
from globalmode.tensor.storage import GlobalStorage, KeptCopy, strided_view
from globalmode.tensor.view_geometry import locate

SMALL_BYTES = 64 << 10
"""This much rides in the message that opens a collective, so gathering it costs no more than one element."""

_QUESTION = "a read of a small tensor"


def is_small(base: TensorSpec) -> bool:
    """Whether a base may keep a copy. With two split dimensions it could not be gathered as one run."""
    is_fit = not (base.layout.is_broadcast or base.sharding.is_stored) and len(base.layout.cuts) < 2
    return is_fit and 0 < base.nbytes <= SMALL_BYTES


def must_send(source: Sharding, target: Sharding) -> bool:
    return source.cycles > 1 or target.cycles > 1 or not plan(source.layout, target.layout).is_local


def record_of(storage: GlobalStorage) -> KeptCopy | None:
    """What is known of the reads since the last write, or None if the storage cannot keep a copy."""
    if storage.keeps_no_copy or storage.is_watched or not is_small(storage.spec):
        return None
    if len(storage.spec.layout.placement.flat) == 1 or not agreement.is_in_step():
        return None
    if storage.mirror is not None and not storage.mirror.is_cpu:
        return None
    if storage.kept is None or storage.kept.restarts != agreement.restarts():
        storage.kept = KeptCopy(agreement.restarts())
    return storage.kept


def read(storage: GlobalStorage, spec: TensorSpec, offset: int, target: Sharding) -> Tensor | None:
    """This rank's piece in `target` of a view of the storage, in place of a read that would communicate.

    None if the caller has to make that read after all.
    """
    kept = None if target.layout.is_partial else record_of(storage)
    if kept is None:
        return None
    is_for_leader = world.is_led and target.layout.placement.flat == (0,) and storage.mirror is None
    if kept.whole is None or (kept.is_leaders_alone and not is_for_leader):
        kept.count_for_table()
        if not target.layout.is_broadcast:  # Rows that only change ranks are no reason to gather all.
            return None
        if not kept.was_read:
            kept.was_read = True
            return None
        kept.whole = _gathered(storage, all_ranks(spec.device.type, 1 if is_for_leader else None))
        kept.is_leaders_alone = is_for_leader
    elif not _holds(storage, kept):
        return None
    holders = all_ranks(spec.device.type, 1 if kept.is_leaders_alone else None)
    if world.rank() in holders:
        view = strided_view(kept.whole, spec, spec.layout.shape, spec.stride, offset)
    else:
        view = kept.whole.new_empty(0, dtype=spec.dtype)
    return reshard(view, Sharding(Layout.whole(holders, spec.shape)), target).clone()


def _gathered(storage: GlobalStorage, holders: Placement) -> Tensor:
    """The base's memory as one run of elements.

    Ranks agree on that memory, but not on the base's shape: a result may be a view where it was made op by
    op, and a base where the call was cached.
    """
    base = storage.spec
    flat = locate(base, (base.shape.numel(),), (1,), 0, base.dtype, base.bits)
    assert flat.is_direct
    terms = storage.piece if storage.unrounded is None else storage.checked_terms()
    own = terms.as_strided(flat.spec.piece_shape, [1])
    whole = Sharding(Layout.whole(holders, flat.spec.shape))
    return reshard(own, flat.spec.sharding, whole).to(base.dtype, copy=True)


def _holds(storage: GlobalStorage, kept: KeptCopy) -> bool:
    assert kept.whole is not None
    is_changed = storage.mirror is not None and not torch.equal(_bytes(storage.mirror), _bytes(kept.whole))
    if not (world.is_led and kept.is_agreed) or is_changed or storage.is_piece_exposed:
        own = bytes([storage.is_piece_exposed, is_changed])
        answers = [own, *agreement.share(world.link(), _QUESTION, own).values()]
        storage.keeps_no_copy = any(is_exposed for is_exposed, _ in answers)
        kept.is_agreed = not any(map(any, answers))
        if not kept.is_agreed:
            storage.kept = None
    return kept.is_agreed


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1]).resolve_conj().resolve_neg().view(torch.uint8)

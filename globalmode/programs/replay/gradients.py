"""Summing the gradients of a program's plain weights: in buckets, and once for several backward passes.

A program's backward pass gives each rank its own term of a weight's gradient. The terms go straight into
buckets, whose sums overlap the rest of the pass, and from there into `.grad`.

Nothing says which micro-batch is the last before the optimizer's step, so it is predicted: as many passes as
went by before the gradients were last used. Earlier passes only add up their terms. The prediction decides
when a sum is made and never what it is, because using a `.grad` sooner makes the sums then. That assumes that
all ranks use it; if one does so alone, they stop with the error for ranks that disagree.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.boxing import PendingSum, start_sum
from globalmode.comm import agreement, objects, world
from globalmode.dispatch.gradient_guards import Guards
from globalmode.engine import buckets, commands
from globalmode.layouts import Layout
from globalmode.sbp import partial_sum
from globalmode.tensor import strides
from globalmode.tensor.sharding import all_ranks

_ALIGNMENT = 16  # elements


class _Accumulator:
    def __init__(self) -> None:
        self._guards = Guards(self._on_use)
        self._terms: dict[int, tuple[Tensor, Tensor]] = {}  # each leaf and this rank's term, not yet sent
        self._ready: dict[int, int] = {}  # the sizes of those that this pass has added to
        self._started: list[tuple[PendingSum, list[Tensor], list[Tensor]]] = []  # with leaves and their slots
        self._leaves: dict[int, Tensor] = {}  # of this pass
        self._first: Callable[[], object] = lambda: None  # the memory of the weight that a pass began with
        self._pass: int | None = None
        self._is_counting = self._was_used = self._defers = self._takes_all = False
        self._passes = 0  # since the gradients were last used
        self._expected = 1

    @contextmanager
    def for_tape(self, takes_all: bool) -> Iterator[None]:
        """Around a pass under a leader, whose leaves are stand-ins. If it fails, nobody wants their sums."""
        self._takes_all = takes_all
        try:
            yield
        finally:
            self._takes_all = False
            self._guards.clear()
            self._terms, self._ready, self._started, self._leaves, self._pass = {}, {}, [], {}, None

    def takes(self, leaf: Tensor) -> bool:
        """Whether autograd would do no more with this tensor's gradient than add it to a plain `.grad`."""
        if type(leaf) not in (Tensor, torch.nn.Parameter):
            return False
        if self._takes_all or not _torch.only_accumulates(leaf):
            return self._takes_all
        held = _torch.grad_property.__get__(leaf)
        return held is None or id(leaf) in self._guards.leaves or buckets.is_own_memory(held)

    def add(self, leaves: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
        if self._pass != _torch.backward_pass_id():
            self._begin_pass(leaves[0].untyped_storage())
        for leaf, term in zip(leaves, terms):
            key, held = id(leaf), _torch.grad_property.__get__(leaf)
            if key in self._terms:
                term = self._terms[key][1].to(buckets.summed_as(term.dtype)) + term
            elif self._defers:  # Autograd may have handed the same memory to the user's own tensors.
                term = term.clone()
            self._terms[key], self._ready[key], self._leaves[key] = (leaf, term), term.nbytes, leaf
            self._is_counting |= held is not None and not world.is_led
            self._guards.add(leaf, held)
        if not self._defers and sum(self._ready.values()) >= buckets.BUCKET_BYTES:
            self._start(list(self._ready))

    def _begin_pass(self, first: torch.UntypedStorage) -> None:
        is_nested = self._pass is not None
        self._pass = _torch.backward_pass_id()
        _torch.after_backward(lambda: commands.replay(self._end_pass))
        if self._first() is not first:  # another model, of which nothing is known
            self._first = ref(first)
            self._is_counting, self._expected, self._passes = False, 1, 0
        if self._is_counting and not is_nested:
            if any(objects.all_gather_object(self._was_used)):
                self._is_counting = self._passes != 1
                self._expected, self._passes = max(self._passes, 1), 0
            self._passes += self._is_counting
        self._was_used, self._defers = False, self._passes < self._expected and self._is_counting

    def _end_pass(self) -> None:
        leaves, self._leaves, self._pass = self._leaves, {}, None
        agreement.fold(len(leaves))  # A rank whose pass has failed is found out by the next collective.
        self._ready.clear()
        if not self._defers:
            self._finish()
            for leaf in leaves.values() if self._is_counting else ():
                self._guards.add(leaf, _torch.grad_property.__get__(leaf))

    def _on_use(self) -> None:
        self._was_used = True
        if self._terms or self._started:
            commands.replay(self._finish)
        self._guards.clear()

    def _start(self, keys: Sequence[int]) -> None:
        alike: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for leaf, term in map(self._terms.pop, keys):
            alike[buckets.summed_as(leaf.dtype), leaf.device].append((leaf, term))
        self._ready.clear()
        for (dtype, device), pairs in alike.items():
            leaves, terms = map(list, zip(*pairs))
            sizes = [-(-leaf.numel() // _ALIGNMENT) * _ALIGNMENT for leaf in leaves]
            flat, slots, start = buckets.new_bucket(sum(sizes), dtype, device), [], 0
            for leaf, size in zip(leaves, sizes):
                stride = leaf.stride() if leaf.is_contiguous() else strides.dense(leaf.shape, leaf.stride())
                slots.append(flat.as_strided(leaf.shape, stride, start))
                start += size
            _torch.copy_each(slots, terms)
            layout = Layout.of(all_ranks(device.type), [partial_sum], ())
            self._started.append((start_sum(flat, layout, for_leader=world.is_led), leaves, slots))

    def _finish(self) -> None:
        with _torch.no_torch_function(), torch.inference_mode(False), torch.no_grad():
            self._start(list(self._terms))
            self._guards.clear()
            started, self._started = self._started, []
            for pending, leaves, slots in started:
                pending.wait()
                for leaf, slot in zip(leaves, slots):
                    if leaf.grad is None:
                        leaf.grad = slot if slot.dtype is leaf.dtype else slot.to(leaf.dtype)
                    else:
                        leaf.grad.add_(slot)


accumulator = _Accumulator()

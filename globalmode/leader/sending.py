"""Sending one command to the followers, doing the leader's share of it, and keeping the ranks in step."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import settings
from globalmode.comm import agreement, gpus, source_lines
from globalmode.comm.agreement import digest, exceptions
from globalmode.comm.link import Link, as_bytes
from globalmode.engine import commands
from globalmode.errors import GlobalModeError, RankMismatchError
from globalmode.leader import channel, copies, freshness, messages, ops
from globalmode.leader.handles import Handles
from globalmode.leader.messages import Message
from globalmode.leader.packing import Packer
from globalmode.programs import budget
from globalmode.programs.replay.pieces import Miss
from globalmode.tensor import replicas
from globalmode.tensor.global_tensor import GLOBAL_CLASSES, GlobalTensor
from globalmode.tensor.kept_copies import SMALL_BYTES
from globalmode.tensor.metadata import base_spec_of
from globalmode.tensor.sharding import Sharding

_SECONDS_PER_COMMAND = 1e-4  # about what sending one costs
_MOST_HELD_BACK = 32
_CHEAP_ELEMENTS = 1 << 17
"""An op on fewer elements can wait for the next message, which would cost more than the op."""
_NO_TENSORS: Mapping[int, Sharding | None] = {}


class Order(NamedTuple):
    """A command as the followers are to get it."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}
    once: Mapping[int, Sharding | None] = _NO_TENSORS
    """By their ids, the plain tensors of which the followers keep no copy, each with the rows they need."""
    written: Sequence[Tensor] = ()
    draws: bool = False
    can_wait: bool = False
    is_view: bool = False


class Sender:
    """Callers hold the leader's lock, and are inside a command."""

    def __init__(self, link: Link) -> None:
        self.link, self.handles = link, Handles()
        self.ops = ops.Ops(self.handles, self._define)
        self._channel = channel.Sender(link)
        self._held_back: list[tuple[Any, ...]] = []
        self._settings: settings.Settings | None = None
        self._line: source_lines.SourceLine | None = None
        self._exposed: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()
        self.has_greeted, self._first_environment = False, dict(os.environ)
        link.before_waiting, link.after_raising = self.flush, partial(self.send, Order("check", ()))

    def run(self, order: Order, own: Callable[[], Any]) -> Any:
        def at_once(send: Callable[[], None]) -> Any:
            send()
            return own()

        return self.run_when_ready(order, at_once)

    def run_when_ready(self, order: Order, own: Callable[[Callable[[], None]], Any]) -> Any:
        """`own` does the leader's share. It first calls its argument, unless the followers have no part."""
        number = errors = 0

        def send() -> None:
            nonlocal number, errors
            number, errors = self.send(order), agreement.errors_shared()
            digest.begin_command(number)
            commands.count_as_led()
            budget.earn(_SECONDS_PER_COMMAND)

        try:
            result = own(send)
        except Exception as error:
            if not number or self.link.broken is not None or isinstance(error, Miss):
                raise
            if isinstance(error, RankMismatchError):  # a fault of ours, after which nothing can be trusted
                places = str(error).rpartition("\n")[0]  # The rest is advice for programs on every rank.
                self.link.broken = RankMismatchError(f"{places}\nThat is a fault of globalmode's.")
                raise
            if exceptions.is_shared(error) and errors != agreement.errors_shared():
                raise
            first = agreement.announce(error)
            if first is error:
                raise
            raise first from None
        except BaseException:
            if number:
                self.link.broken = GlobalModeError("a command was cut short, so the ranks are out of step.")
            raise
        finally:
            if number and errors != agreement.errors_shared() and self.link.broken is None:
                self.send(Order("resume", (number,)))
            for tensor in order.written:  # The followers have written to their copies too, or have failed to.
                if type(tensor) not in GLOBAL_CLASSES:
                    with _torch.no_torch_function():
                        freshness.forget(tensor)
        for position, value in enumerate(
            messages.results_of(order.name, order.args, result) if number else ()
        ):
            if type(value) in GLOBAL_CLASSES:
                if self.handles.number_of(identity := replicas.identity_of(value)) is None:
                    self.handles.add(identity, number + position)
                else:
                    self.handles.free(number + position)
        return result

    def send(self, order: Order) -> int:
        """Returns the command's number. What it refers to goes first, in commands of its own."""
        if self.link.broken is not None:
            raise self.link.broken
        if self.link.reclaim is not None:
            self.link.reclaim()
        if not self.has_greeted:  # Only now, since scripts choose their GPUs in their first lines.
            self.has_greeted = True
            first_gpu = gpus.own() if torch.cuda.is_initialized() else 0
            process = dict(os.environ), list(map(str, sys.path)), list(map(str, sys.argv)), _folder()
            self.send(Order("greet", (*process, first_gpu, self._first_environment)))
        now, line, is_sent = settings.current(), source_lines.caller(), False
        packer = Packer(self, order.once, keeps_all=order.name == "share")
        outgoing = packer.outgoing
        try:
            with _torch.unseen() if _torch.is_intercepted() else _torch.no_torch_function():
                arguments = packer.packed((order.args, order.kwargs))
                for parcel, tensor in outgoing.parcels():
                    self.run(Order("deliver", (parcel,)), partial(copies.deliver, parcel, tensor))
                if outgoing.kept and copies.is_verifying():
                    expected = copies.checksums({n: freshness.memory_of(t) for n, t in outgoing.kept.items()})
                    self.run(Order("verify", (expected,)), agreement.check)
            if outgoing.renews_weight:  # Otherwise one rank might go on with a cast of the old values.
                torch.clear_autocast_cache()
            number = self.handles.new_number()
            targets = [tensor for tensor in order.written if isinstance(tensor, GlobalTensor)]
            written = [self.handles.number_of(replicas.oldest_sharer(tensor)) for tensor in targets]
            message = Message(
                number,
                order.name,
                arguments,
                self.handles.take_freed(),
                outgoing.inline,
                list(filter(None, written)),
                None if now == self._settings else now,
                None if line == self._line else line,
                outgoing.renews_weight,
                messages.random_state() if order.draws else None,
            )
            self._settings, self._line, is_sent = now, line, True
        finally:
            outgoing.close(is_sent=is_sent)
        self._held_back.append(tuple(message))
        is_cheap = order.is_view or (order.can_wait and packer.elements < _CHEAP_ELEMENTS)
        if not is_cheap or len(self._held_back) >= _MOST_HELD_BACK:
            self.flush()
        return number

    def flush(self) -> None:
        if self._held_back:
            frame, self._held_back = pickle.dumps(self._held_back, pickle.HIGHEST_PROTOCOL), []
            self._channel.send(frame)

    def share(self, number: int, make: Callable[..., Any], *args: Any) -> None:
        self.send(Order("share", (number, make, *args), is_view=True))

    def refresh(self, tensor: GlobalTensor) -> None:
        if (exposed := replicas.exposed_memory(tensor)) is None:
            return
        (whole, writes), storage = exposed, replicas.storage_of(tensor)
        stamp: object = None
        if copies.is_worth_keeping(whole):
            stamp = freshness.stamp_of(whole)
        elif whole.is_cpu and whole.nbytes <= SMALL_BYTES and not base_spec_of(tensor).layout.is_broadcast:
            # A split schedule is used at every step. Its few bytes can stand for themselves.
            stamp = as_bytes(whole.clone(memory_format=torch.contiguous_format)).numpy().tobytes()
        if stamp is not None and self._exposed.get(storage) == (stamp, writes):
            return
        if stamp is None and copies.is_worth_keeping(whole):
            stamp = freshness.new_stamp(whole)
        self._exposed.pop(storage, None)
        replicas.note_exposed_write(tensor)
        number = self.handles.number_of(replicas.identity_of(tensor))
        self.send(Order("overwrite", (number, whole), once={id(whole): None}, can_wait=True))
        self._exposed[storage] = stamp, writes

    def _define(self, number: int, pickled: bytes) -> bool:
        return self.run(Order("define", (number, pickled)), partial(ops.define, None)) is not None


def _folder() -> str:
    with suppress(OSError):  # The script may have deleted it.
        return os.getcwd()
    return ""

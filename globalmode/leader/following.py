"""A follower's end: repeat the leader's commands on this rank's pieces, until the leader is gone.

After an error of its own, or one that a round has brought, a follower skips commands until the leader, who
raises that error in the script, says to resume. What the skipped commands should have made or written stays
spoilt, and using it raises the error again.
"""

import copy
import faulthandler
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch

from globalmode import _torch
from globalmode._torch import guards, settings
from globalmode.comm import agreement, gpus, objects, source_lines, world
from globalmode.comm.agreement import digest, exceptions, rounds
from globalmode.comm.link import Link
from globalmode.engine import commands
from globalmode.errors import GlobalModeError
from globalmode.leader import channel, connecting, copies, messages, ops, processes
from globalmode.leader.messages import Message
from globalmode.leader.packing import Unpacker
from globalmode.mode.context import default_block
from globalmode.programs.replay.pieces import Miss
from globalmode.programs.replay.runner import Weights
from globalmode.tensor import replicas
from globalmode.tensor.global_tensor import GLOBAL_CLASSES
from globalmode.tensor.metadata import storage_key

_COMMANDS = """call_function run_op replay create scatter redistribute deep_copy read sum_gradient
    finish_gradients forget_decisions"""
_NEVER_SKIPPED = frozenset(["greet", "share", "overwrite", "resume"])
"""These need no other rank, and the leader counts on them whatever has failed."""


def main(report: Callable[[], Any] = lambda: None) -> NoReturn:
    """The program of a follower that the leader has started."""
    folder, (rank, size, leader) = sys.argv[3], map(int, sys.argv[4:])
    processes.end_with(leader)
    faulthandler.enable()
    link = connecting.as_follower(folder, rank, size)
    connecting.put_under_leader(link)
    Follower(link, report, is_leaders_child=True).follow()
    sys.stderr.flush()
    os._exit(0)  # The leader is waiting, and has no use for a tidy exit.


class _Held(dict[int, Any]):
    """What this follower has for the leader, by number."""

    error: Exception = GlobalModeError("a follower lacks a tensor that it should have. Please report this.")

    def __missing__(self, number: int) -> NoReturn:
        raise _again(self.error)


def _again(error: Exception) -> Exception:
    """The error without the marks of having been raised."""
    fresh = copy.copy(error)
    vars(fresh).clear()
    return fresh


class Follower:
    def __init__(self, link: Link, report: Callable[[], Any], is_leaders_child: bool) -> None:
        self._link, self._is_leaders_child = link, is_leaders_child
        self._held = _Held()
        self._settings = settings.current()
        self._errors = agreement.errors_shared()
        self._skipped: list[tuple[int, object]] = []  # each command's number, and a storage that it writes to
        self._spoilt: WeakKeyDictionary[Any, Exception] = WeakKeyDictionary()
        self._lists: dict[int, set[int]] = {}  # the copies that each list of weights keeps alive
        self._functions: dict[str, Callable[..., Any]] = {
            **{name: getattr(commands, name) for name in _COMMANDS.split()},
            "check": agreement.check,
            "define": self._define,
            "deliver": lambda parcel: self._held.update(copies.deliver(parcel)),
            "greet": self._greet,
            "overwrite": self._overwrite,
            "rebuild": replicas.rebuild,
            "report": lambda: objects.all_gather_object(report()),
            "resume": self._resume,
            "share": self._share,
            "verify": lambda expected: copies.verify(expected, self._held),
        }

    def follow(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The leader's script decides what Ctrl-C means.
        warnings.simplefilter("ignore")  # It gives the same ones.
        receiver = channel.Receiver(self._link)
        with _torch.no_torch_function():
            while self._link.broken is None and (frame := receiver.receive()) is not None:
                for fields in pickle.loads(frame):
                    self._take(Message(*fields))
        if self._link.nccl is not None:
            self._link.nccl.abort()

    def _take(self, message: Message) -> None:
        for number in message.freed:
            self._held.pop(number, None)
        for number in list(self._lists) if message.freed else ():
            if number not in self._held or not self._lists[number].isdisjoint(message.freed):
                del self._lists[number]
                self._held.pop(number, None)
        for number, data in message.inline:
            self._held[number] = copies.from_inline(data)
        if message.settings is not None:
            settings.adopt(message.settings, self._settings)
            self._settings = message.settings
        if message.line is not None:
            source_lines.thread.pinned = message.line
        if message.clears_casts:
            torch.clear_autocast_cache()
        if self._is_halted() and message.name not in _NEVER_SKIPPED:
            self._note_skipped(message)
            return
        try:
            self._run(message)
        except Miss:
            pass
        except Exception as error:
            self._note_skipped(message)
            if not self._is_halted():
                with suppress(Exception):  # A round that was still open may bring another rank's error.
                    agreement.announce(error)
            self._held.error = exceptions.unpack(exceptions.pack(error, self._link.room), self._link.rank)

    def _is_halted(self) -> bool:
        return (
            self._link.broken is not None or rounds.has_announced or self._errors != agreement.errors_shared()
        )

    def _note_skipped(self, message: Message) -> None:
        for number in self._held.keys() & message.written:
            self._skipped.append((message.number, storage_key(replicas.with_identity(self._held[number]))))

    def _run(self, message: Message) -> None:
        now = self._settings
        digest.begin_command(message.number)
        if message.random_state is not None:
            messages.set_random_state(message.random_state)
        unpacker = Unpacker(message.arguments, self._held)
        args, kwargs = unpacker.load()
        for tensor in unpacker.tensors if self._spoilt else ():
            if type(tensor) in GLOBAL_CLASSES and storage_key(tensor) in self._spoilt:
                raise _again(self._spoilt[storage_key(tensor)])
        with (
            torch.inference_mode(now.is_inference),
            torch.set_grad_enabled(now.has_grad),
            settings.keys_of(now),
        ):
            result = self._functions[message.name](*args, **kwargs)
        if message.name == "share" and args[1] is Weights:
            self._lists[args[0]] = unpacker.copies
        for position, value in enumerate(messages.results_of(message.name, args, result)):
            if type(value) in GLOBAL_CLASSES:
                self._held[message.number + position] = replicas.identity_of(value)

    # Steps that are no commands of the engine

    def _greet(
        self,
        environment: dict[str, str],
        path: list[str],
        argv: list[str],
        folder: str,
        first_gpu: int,
        first_environment: dict[str, str],
    ) -> None:
        """One that another launcher has started has its own variables, but for those that the script sets."""
        os.environ.update(dict(environment.items() - first_environment.items()))
        sys.argv[:] = argv
        with suppress(OSError):  # Another machine may not have it.
            os.chdir(folder)
        if self._is_leaders_child:
            os.environ.update(environment)
            sys.path[:] = path
            if world.has_gpu():
                gpus.assign(first_gpu + self._link.rank, self._link.size)
        with guards.with_torch_function():
            default_block()

    def _share(self, number: int, make: Callable[..., Any], *args: Any) -> None:
        self._held[number] = make(*args)

    def _define(self, number: int, pickled: bytes) -> None:
        if (op := ops.define(pickled)) is not None:
            self._held[number] = op

    def _overwrite(self, number: int, whole: torch.Tensor) -> None:
        if number in self._held:
            replicas.overwrite_exposed(replicas.with_identity(self._held[number]), whole)

    def _resume(self, failed: int) -> None:
        """The leader has got through every command before the one numbered `failed`."""
        with suppress(Exception):
            agreement.settle()
        self._spoilt.update(
            {storage: self._held.error for number, storage in self._skipped if number < failed}
        )
        self._skipped.clear()
        self._errors = agreement.errors_shared()

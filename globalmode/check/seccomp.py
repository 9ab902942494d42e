"""Linux's seccomp user notifications: a process waits at chosen system calls until another lets it go on.

The filter needs no privileges, and passes to every thread and program that the process starts. See the
manual page seccomp_unotify(2).
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

# For each machine, its AUDIT_ARCH value and the number of the call `seccomp`.
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST = struct.Struct("=QIIiIQ6Q")


class Request(NamedTuple):
    id: int
    pid: int
    number: int
    arguments: tuple[int, ...]


def install(watched: Mapping[int, tuple[int, int] | None], missing: list[int]) -> int:
    """Filter this thread's calls, and return the descriptor on which they are announced.

    `watched` may give for a call the position of an argument and the bits of which it must have one.
    The calls in `missing` fail as on a kernel without them.
    """
    architecture, seccomp = MACHINES[platform.machine()]
    code = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, architecture)]
    code += [(_RETURN, 0, 0, _NO_SUCH_CALL), (_LOAD, 0, 0, _NUMBER_AT)]
    for number in missing:
        code += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NO_SUCH_CALL)]
    for number, condition in watched.items():
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if condition:
            test = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * condition[0]), (_JUMP_IF_ANY_BIT, 0, 1, condition[1])]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        code += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    code.append((_RETURN, 0, 0, _ALLOW))
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))

    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):  # the first needs Linux 5.19
        if (listener := libc.syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags)), program)) >= 0:
            return int(listener)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def receive(listener: int) -> Request | None:
    """The next waiting call, or None if a signal has ended its wait."""
    buffer = bytearray(_REQUEST.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except (FileNotFoundError, InterruptedError):
        return None
    id, pid, _, number, _, _, *arguments = _REQUEST.unpack(buffer)
    return Request(id, pid, number, tuple(arguments))


def answer(listener: int, request: Request, error: int = 0) -> None:
    """Let the call go on, or make it fail with `error`."""
    response = bytearray(struct.pack("=QqiI", request.id, 0, -error, 0 if error else _CONTINUE))
    with suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, response)

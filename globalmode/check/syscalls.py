"""Announcing to the journal every system call by which a run changes a file, whichever program makes it.

A rank calls `submit`. A thread of the launcher, started by `watched`, then backs up what each call is about
to change. This guards against accidents, and not against a script that means to get past it.
"""

import ctypes
import errno
import os
import platform
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from globalmode.check import seccomp
from globalmode.check.journal import Change, Journal

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_FDCWD, _PATH_MAX, _PR_SET_CHILD_SUBREAPER = -100, 4096, 36
_RENAME_EXCHANGE = 2
_OWN_DESCRIPTORS = re.compile(r"^/(?:dev|proc/self|proc/thread-self)(?=/fd/)")


class _Call(NamedTuple):
    """`paths` has, for each path, the positions of its folder's descriptor and of its name."""

    x86_64: int
    aarch64: int | None
    change: Change | None
    paths: list[tuple[int | None, int | None]]
    flags_at: int | None = None


_CALLS = {
    "open": _Call(2, None, "write", [(None, 0)], flags_at=1),
    "openat": _Call(257, 56, "write", [(0, 1)], flags_at=2),
    "creat": _Call(85, None, "write", [(None, 0)]),
    "truncate": _Call(76, 45, "write", [(None, 0)]),
    "mkdir": _Call(83, None, "create", [(None, 0)]),
    "mkdirat": _Call(258, 34, "create", [(0, 1)]),
    "mknod": _Call(133, None, "create", [(None, 0)]),
    "mknodat": _Call(259, 33, "create", [(0, 1)]),
    "symlink": _Call(88, None, "create", [(None, 1)]),
    "symlinkat": _Call(266, 36, "create", [(1, 2)]),
    "link": _Call(86, None, "create", [(None, 0), (None, 1)]),
    "linkat": _Call(265, 37, "create", [(0, 1), (2, 3)]),
    "rmdir": _Call(84, None, "remove", [(None, 0)]),
    "unlink": _Call(87, None, "remove", [(None, 0)]),
    "unlinkat": _Call(263, 35, "remove", [(0, 1)]),
    "rename": _Call(82, None, None, [(None, 0), (None, 1)]),
    "renameat": _Call(264, 38, None, [(0, 1), (2, 3)]),
    "renameat2": _Call(316, 276, None, [(0, 1), (2, 3)]),
    "chmod": _Call(90, None, "metadata", [(None, 0)]),
    "fchmod": _Call(91, 52, "metadata", [(0, None)]),
    "fchmodat": _Call(268, 53, "metadata", [(0, 1)]),
    "fchmodat2": _Call(452, 452, "metadata", [(0, 1)]),
    "chown": _Call(92, None, "metadata", [(None, 0)]),
    "fchown": _Call(93, 55, "metadata", [(0, None)]),
    "lchown": _Call(94, None, "metadata", [(None, 0)]),
    "fchownat": _Call(260, 54, "metadata", [(0, 1)]),
    "utime": _Call(132, None, "metadata", [(None, 0)]),
    "utimes": _Call(235, None, "metadata", [(None, 0)]),
    "futimesat": _Call(261, None, "metadata", [(0, 1)]),
    "utimensat": _Call(280, 88, "metadata", [(0, 1)]),
    "setxattr": _Call(188, 5, "metadata", [(None, 0)]),
    "lsetxattr": _Call(189, 6, "metadata", [(None, 0)]),
    "fsetxattr": _Call(190, 7, "metadata", [(0, None)]),
    "removexattr": _Call(197, 14, "metadata", [(None, 0)]),
    "lremovexattr": _Call(198, 15, "metadata", [(None, 0)]),
    "fremovexattr": _Call(199, 16, "metadata", [(0, None)]),
}
_BY_NUMBER = {n: call for call in _CALLS.values() if (n := getattr(call, platform.machine(), None))}
# io_uring_setup, openat2, setxattrat, removexattrat. Programs fall back on the calls above.
_MISSING = [425, 437, 463, 466]


def submit(work: Path) -> None:
    """Put this thread, and every thread and program that it starts, under the launcher's watch."""
    with socket.socket(socket.AF_UNIX) as launcher, _address(work) as address:
        launcher.connect(address)
        watched = {n: (c.flags_at, _WRITING) if c.flags_at else None for n, c in _BY_NUMBER.items()}
        listener = seccomp.install(watched, _MISSING)
        socket.send_fds(launcher, [b"."], [listener])
        os.close(listener)


def is_available(work: Path) -> bool:
    """Tried for real, since old kernels, emulators and some containers each lack a different part."""
    if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
        return False
    journal = Journal(trial := work / "trial", [])
    journal.folder.mkdir(parents=True)
    program = f"import sys, {__name__} as s; s.submit(sys.argv[1]); open(sys.argv[2], 'x')"
    with suppress(OSError), watched(trial, journal):
        subprocess.run([sys.executable, "-P", "-c", program, trial, work / "tried"], capture_output=True)
    was_written = (work / "tried").exists()
    journal.undo()
    return was_written and not (work / "tried").exists()


@contextmanager
def watched(work: Path, journal: Journal) -> Iterator[None]:
    """Serve the processes that call `submit`, and at the end stop any that they left running."""
    earlier = _children()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # orphans become our children
    with socket.socket(socket.AF_UNIX) as server, _address(work) as address:
        server.bind(address)
        server.listen(socket.SOMAXCONN)
        stop, stopper = socket.socketpair()
        thread = threading.Thread(target=_serve, args=(server, stop, journal), daemon=True)
        thread.start()
        try:
            yield
        finally:
            while left := _children() - earlier:
                for pid in left:
                    with suppress(ProcessLookupError, ChildProcessError):
                        os.kill(pid, signal.SIGKILL)
                        os.waitpid(pid, 0)
            stopper.close()
            thread.join()
            os.unlink(address)


@contextmanager
def _address(work: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so it goes through a descriptor of its folder."""
    folder = os.open(work, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/socket"
    finally:
        os.close(folder)


def _children() -> set[int]:
    found = set()
    for file in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((file / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(file.name))
    return found


def _serve(server: socket.socket, stop: socket.socket, journal: Journal) -> None:
    """However this ends, the listeners are closed, and from then on the watched calls fail."""
    with ExitStack() as stack, server, stop:
        poll = select.poll()
        for each in (server, stop):
            poll.register(each, select.POLLIN)
        while stop.fileno() not in (ready := dict(poll.poll())):
            for descriptor, events in ready.items():
                if descriptor == server.fileno():
                    with server.accept()[0] as rank:
                        for listener in socket.recv_fds(rank, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]:
                            stack.callback(os.close, listener)
                            poll.register(listener, select.POLLIN)
                elif not events & select.POLLIN:
                    poll.unregister(descriptor)
                elif request := seccomp.receive(descriptor):
                    seccomp.answer(descriptor, request, _back_up(request, journal))


def _back_up(request: seccomp.Request, journal: Journal) -> int:
    """Returns the error with which the call is to fail, or 0."""
    call = _BY_NUMBER[request.number]
    try:
        paths = [_path(request, *positions) for positions in call.paths]
    except PermissionError:
        journal.refuse(f"a file, from process {request.pid}", "that program does not let itself be watched")
        return errno.EACCES
    except OSError as error:  # The process has ended, or gave a bad descriptor or address.
        return errno.EBADF if error.errno == errno.ENOENT else errno.EFAULT
    if not all(map(os.path.isabs, paths)) or paths[0] in ("/dev/stdout", "/dev/stderr"):
        return 0  # a pipe, or the output that the user asked for
    try:
        if call.change is None:
            journal.note_move(*paths)
            if call is _CALLS["renameat2"] and request.arguments[4] & _RENAME_EXCHANGE:
                journal.note_move(*reversed(paths))
            return 0
        if len(paths) == 2:  # Writing to a new hard link would change this file.
            journal.note(paths[0], "write", follow=True)
        if call.change == "metadata":
            journal.note(paths[0], "metadata")  # Flags decide between a link and its target.
        journal.note(paths[-1], call.change, follow=call.change in ("write", "metadata"))
    except PermissionError:
        return errno.EACCES
    return 0


def _path(request: seccomp.Request, folder_at: int | None, name_at: int | None) -> str:
    process, name = f"/proc/{request.pid}", ""
    if name_at is not None and request.arguments[name_at]:
        with open(f"{process}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), _PATH_MAX, request.arguments[name_at])
        name = _OWN_DESCRIPTORS.sub(process, os.fsdecode(text.partition(b"\0")[0]))
    if os.path.isabs(name):
        return name
    descriptor = _AT_FDCWD if folder_at is None else ctypes.c_int(request.arguments[folder_at]).value
    folder = os.readlink(f"{process}/cwd" if descriptor == _AT_FDCWD else f"{process}/fd/{descriptor}")
    return os.path.join(folder, name) if name else folder

"""Streams and events that know what is ordered after what, and refuse a race.

The GPU is as slow as it may be: work is complete only once the host has waited for it. A clock maps each
stream to how many of its launches are known to come earlier.
"""

import contextlib
import functools
import threading

import torch

host_clock = {}
waits = []
"""The cause of each wait of the host."""
_on_completion = []
_thread = threading.local()
_captures = []


def _merge(clock, other):
    for stream, count in other.items():
        clock[stream] = max(count, clock.get(stream, 0))


def refuse_in_capture(call):
    """In the default mode of capture, this also holds for events and streams that are no part of it."""
    if _captures:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({call})")


def host_waits(clock, cause):
    refuse_in_capture(cause)
    waits.append(cause)
    _merge(host_clock, clock)
    due = [entry for entry in _on_completion if is_complete(entry[0])]
    _on_completion[:] = [entry for entry in _on_completion if not is_complete(entry[0])]
    for _, action in due:
        action()


def is_complete(clock):
    return all(host_clock.get(stream, 0) >= count for stream, count in clock.items())


def index_of(device=None):
    if isinstance(device, int):
        return device
    index = None if device is None else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


class Stream:
    every = []  # noqa: RUF012

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", index_of(device))
        self.clock = {self: 0}
        self.every.append(self)

    def launch(self, name, reads=(), writes=()):
        _merge(self.clock, host_clock)
        self.clock[self] += 1
        for tensor, is_write in [(t, False) for t in reads] + [(t, True) for t in writes]:
            uses = vars(tensor.untyped_storage()).setdefault("uses", {})
            for (stream, was_write), count in uses.items():
                if (is_write or was_write) and self.clock.get(stream, 0) < count:
                    raise RuntimeError(f"{name} races with another stream's use of the same memory")
            uses[self, is_write] = self.clock[self]

    def on_completion(self, action):
        _on_completion.append(({self: self.clock[self]}, action))

    def wait_stream(self, other):
        _merge(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_waits(self.clock, "Stream.synchronize")


class Event:
    def __init__(self, enable_timing=False):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or current_stream()).clock)

    def query(self):
        refuse_in_capture("Event.query")
        return is_complete(self.clock)

    def synchronize(self):
        host_waits(self.clock, "Event.synchronize")


_default_stream = functools.cache(Stream)


def current_stream(device=None):
    index = index_of(device)
    return vars(_thread).get(index) or _default_stream(index)


@contextlib.contextmanager
def stream(chosen):
    """As in torch, this also makes the stream's device the current one."""
    if chosen is None:
        yield
        return
    index = chosen.device.index
    before, vars(_thread)[index] = current_stream(index), chosen
    try:
        with torch.cuda.device(index):
            yield
    finally:
        vars(_thread)[index] = before


def synchronize(device=None):
    clock = {each: each.clock[each] for each in Stream.every if each.device.index == index_of(device)}
    host_waits(clock, "synchronize")


def is_current_stream_capturing():
    return current_stream() in _captures


@contextlib.contextmanager
def capture():
    """As `torch.cuda.graph`, though the work is done at once."""
    synchronize()
    with stream(Stream()):
        _captures.append(current_stream())
        try:
            yield
        finally:
            captured = _captures.pop()
    captured.synchronize()

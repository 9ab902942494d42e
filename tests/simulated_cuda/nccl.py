"""ProcessGroupNCCL with its rules. The bytes go over gloo, and what would hang is an error after a while."""

import atexit
import os
import sys
import types
from datetime import timedelta

import torch
import torch.cuda.nccl
import torch.distributed as dist

from tests.simulated_cuda import runtime, streams
from tests.simulated_device import on_host

groups = []
_Gloo = torch._C._distributed_c10d.ProcessGroupGloo


class Communicator:
    """`received` counts the bytes of point-to-point messages. `state` ends as "destroyed" or "aborted"."""

    Options = types.SimpleNamespace
    supports_coalescing = True

    def set_up(self, store, rank, size):
        if not runtime.driver_device_count():  # This starts the driver, though not torch.cuda.
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        self._place = store, rank, size
        self._wire = self._batch = None
        self.state, self.received = "new", 0
        groups.append(self)

    def _is_initialized(self):
        return self.state == "connected"

    def _check(self, tensor):
        if self.state in ("destroyed", "aborted"):
            raise dist.DistBackendError(f"NCCL communicator was {self.state}")
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.dtype == torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
        if self._wire is None:
            self._connect(tensor.device)
        assert tensor.device == self._stream.device, "a second device would need a second communicator"

    def _connect(self, device):
        """The first call does this, so every rank must make one."""
        streams.refuse_in_capture("ncclCommInitRank")
        self._wire = _Gloo(*self._place, timedelta(seconds=30))
        owners = torch.zeros(runtime.machine.gpus)
        owners[runtime.machine.visible[device.index]] = 1
        self._wire.allreduce([owners]).wait()
        if owners.max() > 1:
            raise dist.DistBackendError("Duplicate GPU detected")
        self._stream, self.state = streams.Stream(device), "connected"

    def _launch(self, reads, writes):
        """On NCCL's own stream, after what the current stream has been given so far."""
        device = self._stream.device
        self._stream.wait_stream(streams.current_stream(device))
        self._stream.launch("NCCL", reads, writes)
        done = self._stream.record_event()
        return types.SimpleNamespace(wait=lambda: streams.current_stream(device).wait_event(done))

    def allreduce(self, tensors, options=None):
        self._check(*tensors)
        self._wire.allreduce([on_host(*tensors)]).wait()
        return self._launch([], tensors)

    def reduce(self, tensor, root):
        self._check(tensor)
        self._wire.reduce(on_host(tensor), root).wait()
        return self._launch([], [tensor])

    def _start_coalescing(self):
        self._batch = []

    def send(self, tensors, peer, tag):
        return self._point_to_point("send", *tensors, peer)

    def recv(self, tensors, peer, tag):
        return self._point_to_point("recv", *tensors, peer)

    def _point_to_point(self, way, tensor, peer):
        """There are no tags: messages between two ranks match in their order."""
        self._check(tensor)
        if torch.cuda.current_device() != tensor.device.index:
            raise RuntimeError(f"NCCL may hang: the current device is not {tensor.device}")
        if self._batch is None:
            raise RuntimeError("NCCL may hang: outside a batch, a transfer blocks those behind it")
        self._batch.append((way, tensor, peer))

    def _end_coalescing(self):
        batch, self._batch = self._batch, None
        if not batch:
            return None
        for work in [getattr(self._wire, way)([on_host(tensor)], peer, 0) for way, tensor, peer in batch]:
            work.wait()
        sent, received = ([tensor for way, tensor, _ in batch if way == name] for name in ("send", "recv"))
        self.received += sum(tensor.nbytes for tensor in received)
        return self._launch(sent, received)

    def shutdown(self):
        """ncclCommDestroy waits for all ranks."""
        if self.state == "connected":
            try:
                self._wire.barrier().wait()
            except RuntimeError:
                print("NCCL hangs: not every rank destroys the communicator", file=sys.stderr, flush=True)
                os._exit(70)
        self._end("destroyed")

    def abort(self):
        self._end("aborted")

    def _end(self, state):
        if self.state == "connected" and os.environ.get("NCCL_DEBUG"):
            print(f"NCCL communicator {state}", file=sys.stderr, flush=True)
        self.state, self._wire = state, None

    def _set_sequence_number_for_group(self):
        pass


class Backend(Communicator, _Gloo):
    """What the constructor gives. torch's C++ cannot call these methods, so call them on the object."""

    def __init__(self, store, rank, size, options):
        _Gloo.__init__(self, dist.HashStore(), 0, 1)
        self.set_up(store, rank, size)


class Group(Communicator, dist.ProcessGroup):
    """What `init_process_group` and `new_group` give."""

    def __init__(self, store, rank, size, options):
        dist.ProcessGroup.__init__(self, rank, size)
        self.set_up(store, rank, size)

    _device_types = (torch.device("cuda"),)

    def _get_backend(self, device):
        return self


def _also_on_backend(name):
    stock = getattr(dist.ProcessGroup, name)

    def method(group):
        if torch.device("cuda") in group._device_types:
            getattr(group._get_backend(torch.device("cuda")), name)()
        stock(group)

    setattr(dist.ProcessGroup, name, method)


def _warn_of_leaks():
    if any(group.state == "connected" for group in groups):
        print("WARNING: destroy_process_group() was not called before program exit", file=sys.stderr)


def install():
    Backend._group_start = Backend._group_end = Group._group_start = Group._group_end = lambda self: None
    dist.ProcessGroupNCCL = Backend
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    vars(dist.distributed_c10d).update(ProcessGroupNCCL=Group, _NCCL_AVAILABLE=True)
    for name in "shutdown", "abort":
        _also_on_backend(name)
    atexit.register(_warn_of_leaks)

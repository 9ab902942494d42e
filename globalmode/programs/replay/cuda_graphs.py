"""Running a program as one CUDA graph, if GLOBALMODE_CUDA_GRAPHS=1.

A CUDA graph has the addresses of its inputs and weights built in, and the kernels that torch's settings
chose. So inputs are copied in and outputs are copied out, and the graph is captured anew if a weight has
moved or a setting has changed.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from globalmode._torch.storages import address
from globalmode.comm import agreement, tracing
from globalmode.programs.graph import UNREAD, Graph
from globalmode.programs.replay.plan import Plan
from globalmode.tensor import strides
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import piece_of
from globalmode.tensor.wrapping import wrap

DEVICE_TYPE = "cuda"

Function = Callable[..., tuple[list[Any], list[int]]]


def is_wanted() -> bool:
    return os.environ.get("GLOBALMODE_CUDA_GRAPHS") == "1"


def qualifies(graph: Graph, plan: Plan) -> bool:
    """Whether the program is nothing but kernels on this rank's GPU, from dense inputs to new outputs."""
    given, roots = {*graph.inputs, *graph.state}, list(map(graph.root, graph.outputs))
    if graph.is_dynamic or plan.by_engine or plan.commit_at < len(plan.nodes):
        return False
    if any(node.read != UNREAD or node.draws or node.has_data_shape or node.gathers for node in plan.nodes):
        return False
    made = [graph.tensor(index) for node in plan.nodes for index in node.results]
    ends = [graph.tensor(index) for index in graph.inputs + graph.outputs]
    return (
        all(value is not None and value.device_type == DEVICE_TYPE for value in graph.values)
        and not any(value.requires_grad and graph.settings.has_grad for value in made + ends)
        and all(value.has_piece and strides.is_dense(value.shape, value.stride) for value in ends)
        and len(set(roots) - given) == len(roots)
    )


class CudaGraph:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._key: list[Any] | None = None

    def __call__(self, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[list[Any], list[int]]:
        key = [_settings(), *[address(_piece(tensor)) for tensor in state]]
        with torch.inference_mode(False), torch.no_grad():
            if key != self._key:
                self._inputs = list(map(_copy, inputs))
            for kept, given in zip(self._inputs, inputs):
                _piece(kept).copy_(_piece(given))
        if key != self._key:
            was_caching = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)  # A cached cast would keep a weight's old values.
            try:
                with agreement.muted(), tracing.only():
                    self._replay, self._results = capture(lambda: self._function(*self._inputs))
            finally:
                torch.set_autocast_cache_enabled(was_caching)
            self._key = key
        self._replay()
        outputs, work = self._results
        return list(map(_copy, outputs)), work


def capture(function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """What replays the function's kernels, and the result into whose memory they write."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS and cuDNN set up their workspaces for each stream
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()
    return graph.replay, result


def _settings() -> tuple[object, ...]:
    """Those that do not make another program."""
    cuda: Any = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return (
        *(cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.deterministic),
        torch.are_deterministic_algorithms_enabled(),
    )


def _piece(tensor: Tensor) -> Tensor:
    return piece_of(tensor) if isinstance(tensor, GlobalTensor) else tensor


def _copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, GlobalTensor):
        return tensor.clone()
    spec = spec_of(tensor)
    return wrap(spec.empty().copy_(piece_of(tensor)), spec)

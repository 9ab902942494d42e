"""What the compile tests share."""

import copy
import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, same, spread

WAYS = ["outside", "explicit", "auto"]


def block(way):
    if way == "outside":
        return nullcontext()
    return global_mode() if way == "auto" else global_mode(gm.placement("cpu"), sbp.split(0))


def given(way, tensor):
    return tensor.clone() if way == "auto" else spread(tensor)


class Recorder:
    """A backend that keeps the graphs that it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph

    def shapes(self, *names):
        """The shapes of the results of these aten ops."""
        return [
            tuple(node.meta["val"].shape)
            for graph in self.graphs
            for node in graph.graph.nodes
            if node.op == "call_function" and node.target.__name__.split(".")[0] in names
        ]


@contextmanager
def all_compiled():
    """Start afresh, and fail if a graph runs op by op."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile")
        yield


class Noisy(nn.Module):
    """Has random and constant source ops, dropout, and a mean over the batch."""

    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(6, 10), nn.Dropout(0.3), nn.Linear(10, 4)

    def forward(self, x):
        hidden = self.first(x) + torch.randn(x.shape[0], 10) * torch.arange(10)
        hidden = self.drop(hidden.tanh())
        return self.last(hidden - hidden.mean(0) + torch.rand_like(hidden))


def outcome(module, inputs, **options):
    """What a compiled training step leaves: its result, the generator's state, gradients and buffers."""
    torch.manual_seed(1)
    result = torch.compile(module, **options)(*inputs)
    result.square().sum().backward()
    gradients = [parameter.grad for parameter in module.parameters()]
    assert all(map(is_plain, gradients))
    return result, [torch.get_rng_state(), *gradients, *module.buffers()]


def check_training(module, inputs, way, cut=None, **options):
    """Compare with the same compiled call on plain tensors. Returns the result and the trace."""
    options = {"backend": "aot_eager", "fullgraph": True} | options
    with all_compiled():
        expected, expected_state = outcome(copy.deepcopy(module), inputs, **options)
        with block(way), gm.trace() as log:
            result, state = outcome(module, [cut(t) if cut else given(way, t) for t in inputs], **options)
    same(result, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(state, expected_state, rtol=1e-4, atol=1e-4)
    return result, log

"""Programs as CUDA graphs, on a stand-in that is bound to addresses. tests/gpu has the real thing."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import globalmode as gm
from globalmode.programs.replay import cuda_graphs
from tests.gpu.ranks import check_cuda_graphs
from tests.harness import on_ranks
from tests.programs.support import WARM, Net, compare
from tests.programs.test_replay import TWISTS


class Kernels(TorchDispatchMode):
    """Repeats ops on the memory that they had when they were captured."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.launches.append(tree_map_only(torch.Tensor, torch.Tensor.detach, (op, args, kwargs, result)))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.launches:
                for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **(kwargs or {})))):
                    kept.copy_(new)


@contextlib.contextmanager
def stand_in(wanted="1"):
    captures = []

    def capture(function):
        with Kernels() as kernels:
            result = function()
        captures.append(kernels)
        return kernels.replay, result

    with (
        mock.patch.multiple(cuda_graphs, capture=capture, DEVICE_TYPE="cpu"),
        mock.patch.dict("os.environ", GLOBALMODE_CUDA_GRAPHS=wanted),
        torch.no_grad(),
    ):
        yield captures


def steps(twist=None):
    net = Net(twist)
    results = [net(torch.randn(4, 4)) for _ in range(WARM + 1)]
    net.first.weight.mul_(2)
    results.append(net(torch.randn(4, 4)))
    net.first.weight.data = torch.randn(6, 4)
    results.append(net(torch.randn(4, 4)))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        return results, net(torch.randn(4, 4))


@on_ranks(2)
@pytest.mark.parametrize("layout", [gm.sbp.auto, None], ids=str)
def test_a_graph_follows_its_inputs_and_is_captured_anew_when_a_weight_moves_or_a_setting_changes(layout):
    placement = gm.placement("cpu", None if layout else [0])
    with stand_in() as captures:
        log = compare(steps, lambda: gm.global_mode(placement))
    assert len(log.replays) == 5 and len(captures) == 3


@on_ranks(2)
@pytest.mark.parametrize("twist", ["rows meet", "dropout", "value", "buffer", None])
def test_other_programs_and_those_not_asked_for_stay_as_they_are(twist):
    with stand_in("1" if twist else "0") as captures:
        assert compare(lambda: steps(TWISTS.get(twist))).replays and not captures


@on_ranks(2)
def test_what_the_gpu_tests_ask_of_a_unet():
    with stand_in():
        check_cuda_graphs("cpu")

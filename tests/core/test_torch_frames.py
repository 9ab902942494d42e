"""`_torch.frames` goes by the names of torch's files and functions. These fail when torch renames one."""

import io
import os

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from globalmode._torch import frames


def answers(question, action):
    """What `question()` says inside each torch function that `action` calls."""
    found = {}

    class Asking(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            found.setdefault(func.__name__, question())
            return func(*args, **(kwargs or {}))

    with Asking():
        action()
    return found


def is_from(paths):
    """The answer of `is_called_from`, asked from a frame that passes for a mode's own."""

    def __torch_function__():
        return frames.is_called_from(paths)

    return __torch_function__


@pytest.mark.parametrize("path", frames.WEIGHT_MAKERS + frames.FILE_LOADERS + frames.FORWARDERS)
def test_the_named_files_exist(path):
    assert os.path.exists(path)


def test_a_layer_makes_its_weights_and_the_user_does_not():
    assert answers(is_from(frames.LAYERS), lambda: nn.Linear(2, 2))["empty"]
    assert answers(is_from(frames.WEIGHT_MAKERS), lambda: nn.LazyLinear(2)(torch.ones(1, 2)))["empty"]
    assert not answers(is_from(frames.TORCH), lambda: torch.empty(2))["empty"]


def test_a_default_device_does_not_hide_the_caller():
    def action():
        with torch.device("cpu"):
            torch.empty(2)

    assert not answers(is_from(frames.TORCH), action)["empty"]


def test_an_optimizers_state_is_torchs_but_no_layers():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    assert answers(is_from(frames.TORCH), torch.optim.Adam([weight]).step)["zeros_like"]
    assert not answers(is_from(frames.LAYERS), torch.optim.Adam([weight]).step)["zeros_like"]


def test_loading_a_file():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    found = answers(is_from(frames.FILE_LOADERS), lambda: torch.load(io.BytesIO(file.getvalue())))
    assert found["empty"]


def test_moving_a_module_is_told_from_moving_a_tensor():
    def __torch_function__():
        return frames.is_under(frozenset(), frames.caller())

    layer = nn.Linear(2, 2)
    assert answers(__torch_function__, lambda: layer.to(torch.float64))["to"]
    assert not answers(__torch_function__, lambda: layer.weight.to(torch.float32))["to"]


def test_autograds_own_ops_are_told_from_those_of_a_hook():
    seen = []

    class Asking(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):  # or torch puts a frame of its own around the method below
            return False

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op, frames.accumulating_leaf()))
            return op(*args, **(kwargs or {}))

    leaf = torch.ones(2, requires_grad=True)
    leaf.grad = torch.zeros(2)
    leaf.register_hook(lambda grad: grad.sin())
    leaf.register_post_accumulate_grad_hook(lambda leaf: (leaf.grad.cos(), None)[1])
    loss = leaf.exp().sum()
    with Asking():
        loss.backward()
    aten = torch.ops.aten
    assert {aten.sin.default, aten.cos.default} < {op for op, _ in seen}
    assert [(op, found is leaf) for op, found in seen if found is not None] == [(aten.add_.Tensor, True)]


def test_a_loader_is_found_while_it_starts_its_workers(monkeypatch):
    found, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: (found.append(frames.starting_loader()), fork())[1])
    loader = DataLoader([1, 2], num_workers=1, multiprocessing_context="fork")
    iterator = iter(loader)
    assert found == [(loader, iterator)] and frames.starting_loader() is None
    assert [batch.item() for batch in iterator] == [1, 2]

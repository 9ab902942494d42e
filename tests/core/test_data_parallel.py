import copy
import inspect
import io
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks

SEEN = []


class Net(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)
        self.register_buffer("count", torch.zeros(()))
        self.twist = twist

    def forward(self, x, shift=0.0, extra=None):
        SEEN.append(x)
        h = self.first(x).relu() + shift + torch.arange(6)
        h = h if self.twist is None else self.twist(self, h)
        return {"y": self.second(h if extra is None else h * extra), "flat": h.view(-1), "none": None}


def took_the_fast_path(rows):
    return is_plain(SEEN[-1]) and len(SEEN[-1]) == own_rows(rows)


@on_ranks(2, 3)
@pytest.mark.parametrize("layout", [None, sbp.auto, sbp.split(0)])
@pytest.mark.filterwarnings("error")
def test_later_calls_run_the_plain_module_on_own_rows(layout):
    net = Net()
    reference = copy.deepcopy(net)
    assert gm.data_parallel(net) is net
    for shift in 0.5, 1.5, 2.5:
        x, extra = torch.randn(5, 4), torch.randn(5, 6)
        expected = reference(x, shift, extra=extra)
        block = global_mode(False) if layout is None else global_mode(sbp=layout)
        with torch.no_grad(), block:
            given = x if layout == sbp.auto else spread(x)
            with gm.trace() as log:
                result = net(given, shift, extra=extra)
        assert not log.collectives and log.split_fraction == 1
        assert len(result["flat"].to_local()) == own_rows(5) * 6
        same(result, expected)
    assert took_the_fast_path(5)


@on_ranks(2)
@pytest.mark.filterwarnings("error")
def test_gradients_are_whole():
    net = Net()
    reference = copy.deepcopy(net)
    gm.data_parallel(net)
    for _ in range(3):
        inputs = [torch.randn(5, 4, requires_grad=True), torch.randn(6, requires_grad=True)]
        twins = copy.deepcopy(inputs)
        reference(twins[0], extra=twins[1])["y"].square().mean().backward()
        with global_mode():
            net(inputs[0], extra=inputs[1])["y"].square().mean().backward()
        grads = [tensor.grad for tensor in (*inputs, *net.parameters())]
        assert all(map(is_plain, grads))
        same(grads, [tensor.grad for tensor in (*twins, *reference.parameters())])
    assert took_the_fast_path(5)


LOOSE = torch.ones(6, requires_grad=True)
UNSAFE = {
    "mean": (lambda net, h: h - h.mean(0), "rows meet"),
    "dropout": (lambda net, h: torch.dropout(h, 0.5, True), "random numbers"),
    "source op": (lambda net, h: h + torch.randn(6), "random numbers"),
    "item": (lambda net, h: h * net.count.item(), "value is read"),
    "tolist": (lambda net, h: h * net.count.tolist(), "value is read"),
    "buffer": (lambda net, h: h + net.count.add_(1), "is written"),
    "attribute": (lambda net, h: setattr(net, "last", h) or h, "attribute"),
    "position": (lambda net, h: h + torch.arange(len(h))[:, None], "another result"),
    "size": (lambda net, h: h / len(h), "another result"),
    "checkpoint": (lambda net, h: checkpoint(torch.sin, h, use_reentrant=False), "checkpointed"),
    "loose leaf": (lambda net, h: h * LOOSE, "neither an input nor a parameter"),
}


@on_ranks(2)
@pytest.mark.parametrize("kind", UNSAFE)
def test_an_unsafe_module_says_why_and_stays_right(kind):
    twist, reason = UNSAFE[kind]
    net, x = Net(twist), torch.randn(5, 4)
    reference = copy.deepcopy(net)
    gm.data_parallel(net)
    torch.manual_seed(0)
    expected = [reference(x) for _ in range(3)]
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=reason), global_mode():
        results = [net(x) for _ in range(3)]
    assert not took_the_fast_path(5)
    same(results, expected)


@on_ranks(2)
def test_changes_start_over():
    net, x = gm.data_parallel(Net().eval()), spread(torch.randn(4, 4))

    def settles():
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            net(x), net(x)
        return took_the_fast_path(4), " ".join(str(warning.message) for warning in said)

    assert settles() == (True, "")
    net.second = nn.Sequential(nn.Dropout(), net.second).eval()
    assert settles() == (True, "")
    net.train()
    is_fast, said = settles()
    assert not is_fast and "random" in said
    net.eval()
    hook = net.first.register_forward_hook(lambda *_: None)
    is_fast, said = settles()
    assert not is_fast and "first has hooks" in said
    hook.remove()
    assert settles() == (True, "")


@on_ranks(3)
def test_fewer_rows_than_ranks_and_plain_calls():
    net, x = gm.data_parallel(Net()), torch.randn(2, 4)
    expected = net(x)
    assert is_plain(expected["y"])
    for _ in range(2):
        same(net(spread(x)), expected)


@on_ranks(2)
def test_the_module_can_still_be_copied_saved_and_inspected():
    net, x = gm.data_parallel(Net()), torch.randn(4, 4)
    twin = copy.deepcopy(net)
    twin.second.bias.data += 1
    twin(spread(x))
    same(twin(spread(x))["y"], net(x)["y"] + 1)
    file = io.BytesIO()
    torch.save(net, file)
    assert b"globalmode" not in file.getvalue()
    same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), net(x))
    assert list(inspect.signature(net.forward).parameters) == ["x", "shift", "extra"]
    with pytest.raises(TypeError, match=r"pipe\.unet"):
        gm.data_parallel(len)

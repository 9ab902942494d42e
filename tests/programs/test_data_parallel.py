"""`gm.data_parallel`: programs from the first call on, also outside a block, and a warning if none comes."""

import copy
import inspect
import io

import pytest
import torch

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import own_rows, same, spread
from tests.harness import on_ranks
from tests.programs.support import Net


@on_ranks(2, 3)
@pytest.mark.parametrize("layout", [None, sbp.auto, sbp.split(0)])
@pytest.mark.filterwarnings("error")
def test_the_third_call_is_replayed(layout):
    net = Net()
    reference = copy.deepcopy(net)
    assert gm.data_parallel(net) is net
    for _ in range(3):
        x = torch.randn(5, 4)
        block = global_mode(False) if layout is None else global_mode(sbp=layout, data_parallel=False)
        with block:
            given = x if layout == sbp.auto else spread(x)
            with gm.trace() as log:
                result = net(given)
        assert log.split_fraction == 1 and len(result.to_local()) == own_rows(5)
        same(result, reference(x))
    assert log.replays == ["Net"]


@on_ranks(2)
def test_a_warning_says_why_not_and_the_module_is_tried_again():
    net, x, seen = gm.data_parallel(Net()), spread(torch.randn(4, 4)), []
    hook = net.first.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match=r"data_parallel\(Net\) stays op by op: it changes seen"):
        for _ in range(3):
            net(x)
    hook.remove()
    with gm.trace() as log:
        for _ in range(5):
            net(x)
    assert len(seen) == 3 and log.replays


@on_ranks(2)
def test_the_module_can_still_be_copied_saved_and_inspected():
    net, x = gm.data_parallel(Net()), torch.randn(4, 4)
    net(spread(x)), net(spread(x))
    twin = copy.deepcopy(net)
    twin.second.bias.data += 1
    with gm.trace() as log:
        results = [twin(spread(x)) for _ in range(3)]
    assert log.replays
    same(results[-1].atanh(), net(x).atanh() + 1, atol=1e-4, rtol=1e-4)
    file = io.BytesIO()
    torch.save(net, file)
    assert b"globalmode" not in file.getvalue()
    same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), net(x))
    assert list(inspect.signature(net.forward).parameters) == ["x"]
    with pytest.raises(TypeError, match=r"pipe\.unet"):
        gm.data_parallel(len)

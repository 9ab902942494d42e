"""How a leader's function reaches its followers."""

import functools
import logging
import os
import threading

import pytest
import torch
import torch.nn.functional as F

import globalmode as gm
from globalmode._torch import storages
from tests.core.support import spread
from tests.harness import on_leader
from tests.leader.support import bytes_sent
from tests.mapping.support import on_all_ranks, wait_for


@on_leader(3)
def test_weights_go_once_and_again_when_they_change(tmp_path):
    net, x = torch.nn.Linear(256, 256), torch.randn(4, 256)

    def sent(name):
        with gm.trace() as log:
            for y in on_all_ranks(lambda: net(x).sum(), tmp_path / name):
                torch.testing.assert_close(y, net(x).sum())
        return log.bytes_sent / net.weight.nbytes

    assert sent("first") >= 1 and sent("again") < 0.1
    assert bytes_sent(lambda: net(x)) < net.weight.nbytes / 10
    net.weight.data.mul_(2)
    assert sent("changed") >= 1


@on_leader(2)
def test_an_item_cannot_spoil_the_copies_that_a_follower_keeps(tmp_path):
    net, x = torch.nn.Linear(256, 256), torch.randn(4, 256)
    row = net.weight.detach()[0]

    def spoil():
        if gm.rank():
            net(x).sum().backward()
            assert storages.is_armed(net.weight)  # It has taken no memory of its own so far.
            net.weight.data.zero_()
            net.bias.data = torch.ones(256)
        return row.any().item()

    assert on_all_ranks(spoil, tmp_path / "spoil") == [True, False]
    bytes_sent(lambda: net(x))
    assert on_all_ranks(lambda: net.weight.any().item(), tmp_path / "look") == [True, True]


@on_leader(2)
def test_followers_have_the_scripts_folder_variables_and_log_handlers(tmp_path):
    records, logger = [], logging.getLogger("pictures")
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)

    def look():
        logger.info("on %d", gm.rank())
        return os.getcwd(), os.environ["STYLE"]

    for name in "ab":
        (folder := tmp_path / name).mkdir()
        os.chdir(folder)
        os.environ["STYLE"] = name
        assert on_all_ranks(look, folder) == [(str(folder), name)] * 2
    assert sorted(records) == ["on 0", "on 0", "on 1", "on 1"]


@on_leader(2)
def test_patches_of_installed_code_hold_on_followers_while_they_map(tmp_path):
    net, x = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU()), torch.tensor([-1.0, 1])
    relu, expected = F.relu, net(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "relu", functools.wraps(relu)(lambda x, inplace: relu(x) + 1))
        patch.setattr(torch.nn.Tanh, "forward", lambda self, x: 2 * x)
        assert on_all_ranks(lambda: net(x).tolist(), tmp_path / "patched") == [[1, 3]] * 2
        lock = threading.Lock()
        patch.setattr(torch.nn.Tanh, "forward", lambda self, x: lock and x)
        with pytest.raises(gm.GlobalModeError, match=r"Tanh\.forward has been replaced"):
            on_all_ranks(lambda: net(x).tolist(), tmp_path / "refused")
    assert on_all_ranks(lambda: net(x).tolist(), tmp_path / "stock") == [expected.tolist()] * 2


@on_leader(2)
def test_cached_functions_own_ops_and_replayed_modules(tmp_path):
    net = gm.data_parallel(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))
    for _ in range(4):
        net(spread(torch.ones(4, 2)))

    @functools.cache
    def power(n):
        return 1 if n == 0 else 2 * power(n - 1)

    @gm.op(rule="n -> n")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def work():
        return [triple(net(torch.ones(2)) * power(3)).tolist() for _ in range(4)]

    assert on_all_ranks(work, tmp_path) == [[(24 * net(torch.ones(2))).tolist()] * 4] * 2


@on_leader(2)
def test_models_that_pickle_refuses(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())

    def negating(graph, _):
        return lambda *args: [-y for y in graph(*args)]

    normed, scripted, in_place, x = make(), torch.jit.script(make()), make(), torch.ones(2)
    torch.nn.utils.parametrizations.weight_norm(normed[0])
    in_place.compile(backend=negating)
    models = normed, scripted, in_place, torch.compile(lambda x: normed[1](x), backend=negating)
    expected = [model(x).tolist() for model in models]
    assert on_all_ranks(lambda: [model(x).tolist() for model in models], tmp_path) == [expected] * 2


@on_leader(2)
def test_a_function_that_cannot_be_sent_names_the_cause():
    lock = threading.Lock()
    with pytest.raises(gm.GlobalModeError, match=r"cannot pickle '_thread.lock'.*--every-rank"):
        gm.map(lambda i: lock.locked(), range(4), progress=False)
    with pytest.raises(gm.GlobalModeError, match=r"uses a global tensor inside gm\.map"):
        gm.map(lambda i: gm.to_global(torch.ones(2)).tolist(), range(4), progress=False)
    assert gm.map(abs, [-1, -2, -3], progress=False) == [1, 2, 3]


@on_leader(3)
def test_another_thread_has_the_followers_between_items(tmp_path):
    sums = []

    def compute():
        wait_for((tmp_path / "begun").exists)
        sums.append(spread(torch.ones(6)).sum().item())
        (tmp_path / "computed").touch()

    def work(i):
        if gm.rank() == 0:
            (tmp_path / "begun").touch()
            wait_for((tmp_path / "computed").exists)
        else:
            wait_for((tmp_path / "begun").exists)
        return -i

    (thread := threading.Thread(target=compute)).start()
    assert gm.map(work, range(200), progress=False) == [-i for i in range(200)]
    thread.join()
    assert sums == [6]

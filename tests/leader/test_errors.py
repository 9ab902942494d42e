"""An error on any rank is raised in the script, which can catch it and go on."""

import signal
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from globalmode.engine.ops import by_rule
from tests.core.support import same, spread
from tests.harness import on_leader
from tests.leader.support import on_each_rank
from tests.programs.support import WARM, Net

WHOLE = torch.arange(12.0).view(6, 2)


def still_works():
    with gm.global_mode():
        same((spread(WHOLE) @ WHOLE.T).sum(0), (WHOLE @ WHOLE.T).sum(0))


@contextmanager
def out_of_memory(rank, name):
    """The op fails on that rank. No check follows it, so the others go on."""

    def install():
        def on_pieces(decision, op, *rest, real=by_rule._on_pieces):
            if op.__name__.startswith(name) and gm.rank() == rank:
                raise torch.OutOfMemoryError(f"no room on rank {rank}")
            return real(decision, op, *rest)

        by_rule._on_pieces = on_pieces

    on_each_rank(install)
    try:
        yield
    finally:
        on_each_rank(lambda: setattr(by_rule, "_on_pieces", by_rule._on_pieces.__kwdefaults__["real"]))


@on_leader(2, 3)
@pytest.mark.parametrize("row", [0, 5])
def test_a_value_that_one_ranks_rows_refuse(row):
    tokens = torch.zeros(6, 2, dtype=torch.long)
    tokens[row] = 99
    for _ in range(2):
        with gm.global_mode(), pytest.raises(IndexError, match="out of range"):
            F.embedding(tokens, torch.ones(9, 3))
        still_works()


@on_leader(2, 3)
def test_a_mistake_that_every_rank_meets_spoils_nothing():
    x = spread(WHOLE)
    with pytest.raises(RuntimeError, match="size of tensor"):
        x.add_(torch.ones(5))
    elsewhere = gm.to_global(WHOLE, gm.placement("cpu", [0]), gm.sbp.broadcast)
    with pytest.raises(gm.LayoutError, match="different ranks"):
        torch.aminmax(torch.stack([WHOLE] * 2), dim=0, out=(x, elsewhere))
    same(x, WHOLE)


@on_leader(2, 3)
def test_a_followers_error_spoils_what_came_after_and_is_raised_by_the_next_read():
    earlier, written = spread(WHOLE), spread(WHOLE)
    with out_of_memory(gm.world_size() - 1, "lgamma"):
        result = earlier.lgamma()
        for _ in range(2000):  # more than the channel holds
            result = result + 1
        written[1:].add_(1)
        for spoilt in result, result, written, result * 2:
            with pytest.raises(torch.OutOfMemoryError, match="no room on rank"):
                spoilt.sum().item()
    same(earlier, WHOLE)
    still_works()


@on_leader(2, 3)
def test_the_leaders_own_share_fails():
    x = spread(WHOLE)
    with out_of_memory(0, "lgamma"), pytest.raises(torch.OutOfMemoryError, match="rank 0"):
        x.lgamma()
    same(x.lgamma(), WHOLE.lgamma())


@on_leader(2, 3)
@pytest.mark.parametrize("rank", [0, 1])
def test_training_goes_on_after_a_backward_pass_has_failed(rank):
    net, x = nn.Sequential(nn.Linear(4, 1100), nn.Softplus(), nn.Linear(1100, 1100)), torch.randn(6, 4)
    with gm.global_mode(data_parallel=False):
        with out_of_memory(rank, "softplus_backward"), pytest.raises(torch.OutOfMemoryError):
            net(x).sum().backward()
        net.zero_grad()
        net(x).sum().backward()
    expected = torch.autograd.grad(net(x).sum(), list(net.parameters()))
    same([weight.grad for weight in net.parameters()], list(expected), rtol=1e-4, atol=1e-4)


@on_leader(2, 3)
@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("has_grad", [False, True])
def test_a_program_meets_a_value_that_it_refuses(has_grad, row):
    net = nn.Sequential(nn.Embedding(9, 4), Net())
    good = torch.randint(9, (6, 2))
    bad = good.index_fill(0, torch.tensor(row), 9)
    expected = net(good)
    with gm.global_mode(), torch.set_grad_enabled(has_grad):
        for _ in range(WARM):
            net(good)
        with pytest.raises(IndexError):
            net(bad)
        with gm.trace() as log:
            same(net(good), expected)
    assert log.replays == ["Sequential"]


@on_leader(2)
def test_a_signal_handler_runs_between_commands_and_may_read_tensors():
    x, seen = spread(WHOLE), []

    def handler(number, frame):
        seen.append(x.sum().item())
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handler)
    try:
        assert signal.getsignal(signal.SIGALRM) is handler
        for step in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + step * 0.00007)
                while True:
                    (x * 2).sum().item()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert seen == [66] * 60
    still_works()

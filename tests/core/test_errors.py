"""An error that only one rank's rows cause is raised on every rank."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp
from globalmode.comm.agreement import exceptions
from tests.core.support import same, spread
from tests.harness import on_ranks

TABLE, SCORES = torch.arange(20.0).view(5, 4), torch.arange(20.0).view(4, 5)

# Each takes four indices, and fails if one of them is 9.
CALLS = {
    "embedding": lambda i: F.embedding(i, TABLE),
    "subscript": lambda i: TABLE[i],
    "pick per row": lambda i: (SCORES + i[:, None])[torch.arange(4), i],
    "gather": lambda i: SCORES.gather(1, i[:, None]),
    "scatter": lambda i: (SCORES + i[:, None]).scatter_(1, i[:, None], 1.0),
    "cross entropy": lambda i: F.cross_entropy(SCORES, i),
    "binary cross entropy": lambda i: F.binary_cross_entropy(i / 5, torch.ones(4)),
    "one_hot": lambda i: F.one_hot(i, 5),
    "integer division": lambda i: torch.arange(4) // (i - 9),
    "multinomial": lambda i: torch.multinomial((5.0 - i)[:, None], 1),
    "svd": lambda i: torch.linalg.svdvals(((9.0 - i) / (9.0 - i)).view(4, 1, 1)),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("ranks", [None, [1]])
def test_a_bad_value_raises_at_the_op_and_the_program_goes_on(name, ranks):
    call, good, placement = CALLS[name], torch.tensor([0, 1, 2, 3]), gm.placement("cpu", ranks)
    with torch.no_grad():
        for row in 0, 3, 3:  # the last time on the fast path
            bad = good.index_fill(0, torch.tensor(row), 9)
            with pytest.raises(Exception) as expected:
                call(bad)
            spread_bad, spread_good = (gm.to_global(i, placement, sbp.split(0)) for i in (bad, good))
            with pytest.raises(expected.type):
                call(spread_bad)
            same(call(spread_good), call(good))


@on_ranks(2)
def test_when_two_ranks_fail_both_raise_the_first_rows_error():
    with pytest.raises(IndexError, match="Target 7 "):
        F.cross_entropy(SCORES, spread(torch.tensor([7, 0, 0, 8])))


@on_ranks(2)
@pytest.mark.parametrize("wrap", [gm.data_parallel, lambda model: torch.compile(model, backend="aot_eager")])
def test_a_module_that_runs_on_its_own_rows_raises_within_its_call(wrap):
    plain = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2))
    tokens = torch.tensor([[0], [1], [2], [3]])
    expected, model = plain(tokens), wrap(plain)
    with global_mode(), torch.no_grad():
        model(tokens), model(tokens)
        with pytest.raises(IndexError):
            model(tokens * 2)
        result = model(tokens)
    assert result.sbp == (sbp.split(0),)
    same(result, expected)


def failing_on_last_rank(name):
    """A pointwise op, which no rank expects to fail, that runs out of memory on one."""
    library = torch.library.Library("aten", "IMPL")

    def kernel(*args):
        raise torch.OutOfMemoryError("no room for these rows")

    if gm.rank() == gm.world_size() - 1:
        library.impl(name, kernel, "CPU")
    return library


@on_ranks(2, 3)
@pytest.mark.filterwarnings("ignore:.*verriding a previously registered kernel", "ignore:Warning only once")
def test_any_other_error_arrives_by_the_next_read():
    x = spread(torch.ones(6))
    x.erfc()
    library = failing_on_last_rank("erfc")
    try:
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            (x.erfc() + 1).sum().item()
    finally:
        library._destroy()
    assert x.sum().item() == 6


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:.*verriding a previously registered kernel", "ignore:Warning only once")
def test_training_goes_on_after_one_rank_fails_in_backward():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(6, 4)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    model(spread(x)).sum().backward()
    model.zero_grad()
    library = failing_on_last_rank("tanh_backward")
    try:
        with pytest.raises(torch.OutOfMemoryError):
            model(spread(x)).sum().backward()
    finally:
        library._destroy()
    assert model[2].weight.grad.isnan().all()  # its sum never came
    model.zero_grad()
    model(spread(x)).sum().backward()
    same([p.grad for p in model.parameters()], list(expected))


def test_an_error_that_does_not_pickle_or_fit_travels_as_its_nearest_base():
    class Local(KeyError):
        pass

    assert type(exceptions.unpack(exceptions.pack(Local("x"), 2048), 1)) is KeyError
    long = exceptions.pack(ValueError("x" * 10**5), 2048)
    assert len(long) <= 2048 and type(exceptions.unpack(long, 1)) is ValueError

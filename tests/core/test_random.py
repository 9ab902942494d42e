import pytest
import torch
import torch.nn.functional as F

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import own_rows, same, spread
from tests.harness import on_ranks

LOCAL_DRAWS = {
    "randn_like": torch.randn_like,
    "permuted": lambda x: torch.randn_like(x.transpose(1, 2)),
    "randint_like": lambda x: torch.randint_like(x, 3, 9),
    "fill": lambda x: x.clone().normal_(),
    "fill of a slice": lambda x: x.clone()[:, 1:].normal_(),
    "dropout": lambda x: F.dropout(x, 0.3),
    "channel dropout": lambda x: F.dropout1d(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "multinomial": lambda x: torch.multinomial(x.flatten(1), 1),
    "multinomial of several": lambda x: torch.multinomial(x.flatten(1), 3),
    "gumbel": F.gumbel_softmax,
}
GATHERING_DRAWS = {
    "with replacement": lambda x: torch.multinomial(x.flatten(1), 3, replacement=True),
    "bernoulli": torch.bernoulli,
    "normal": lambda x: torch.normal(x, x),
    "poisson": torch.poisson,
    "rrelu": lambda x: F.rrelu(x - 0.5, training=True),
}


@on_ranks(2, 4)
@pytest.mark.parametrize("name", [*LOCAL_DRAWS, *GATHERING_DRAWS])
def test_draws_and_the_generator_s_state_are_those_of_one_process(name):
    draw, whole = (LOCAL_DRAWS | GATHERING_DRAWS)[name], torch.rand(3, 4, 6)
    x = spread(whole)
    torch.manual_seed(1)
    expected, state = draw(whole), torch.get_rng_state()
    torch.manual_seed(1)
    with gm.trace() as log:
        result = draw(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(result.to_local()) == own_rows(3)
    assert bool(log.collectives) == (name in GATHERING_DRAWS)
    same(result, expected)


@on_ranks(3)
def test_ranks_outside_the_placement_keep_up_with_the_stream():
    def program():
        torch.manual_seed(2)
        return torch.bernoulli(F.dropout(torch.rand(4, 3)) / 2), torch.rand(2)

    expected = program()
    with global_mode(gm.placement("cpu", [1, 2]), sbp.split(0)):
        same(program(), expected)
    after = torch.rand(3)
    program()
    assert torch.equal(after, torch.rand(3))


@on_ranks(2)
def test_ranks_with_different_seeds_are_caught():
    torch.manual_seed(gm.rank())
    with global_mode(gm.placement("cpu"), sbp.split(0)), pytest.raises(gm.RankMismatchError, match="seed"):
        torch.randn(4).tolist()

"""What the leader's tests share."""

import torch

import globalmode as gm
from tests.core.support import spread


def on_each_rank(function):
    """The number that `function()` gives on each rank. It travels there as the body of an op."""
    op = gm.op(rule="n -> n")(lambda x: torch.full_like(x, function() or 0))
    op.register_fake(lambda x: torch.empty_like(x))
    return op(spread(torch.zeros(gm.world_size(), dtype=torch.float64))).tolist()


def bytes_sent(function, **options):
    """What the leader sends for `function()` in a block, whose result must be that of one process."""
    state, expected = torch.get_rng_state(), function()
    torch.set_rng_state(state)
    with gm.global_mode(**options), gm.trace() as log:
        actual = function()
    assert log.split_flops
    tolerance = 0.05 if expected.dtype is torch.bfloat16 else 1e-4
    torch.testing.assert_close(gm.gather(actual), expected, rtol=tolerance, atol=tolerance)
    return log.bytes_sent

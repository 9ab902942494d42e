"""What the core's tests share."""

import torch

import globalmode as gm
from globalmode import sbp


def spread(whole, layout=None):
    """A copy of `whole` on all ranks, split by rows unless `layout` says otherwise."""
    return gm.to_global(whole, gm.placement("cpu"), layout or sbp.split(0))


def partial(whole):
    """`whole` as a partial sum whose terms differ in size and sign."""
    noise = torch.randn(gm.world_size(), *whole.shape, generator=torch.Generator().manual_seed(5))
    terms = (noise * 3).round().to(whole.dtype)
    terms[0] = whole - terms[1:].sum(0)
    return gm.from_local(terms[gm.rank()].clone(), gm.placement("cpu"), sbp.partial_sum)


def same(actual, expected, **tolerances):
    torch.testing.assert_close(gm.gather(actual), expected, **tolerances)


def own_rows(count):
    """How many of `count` rows a fresh split gives this rank."""
    return len(torch.arange(count).tensor_split(gm.world_size())[gm.rank()])


def exchanges(log):
    """The collectives of a trace, without the small plain tensors that ride with a leader's commands."""
    return [collective for collective in log.collectives if "with a command" not in collective.detail]


def is_plain(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)

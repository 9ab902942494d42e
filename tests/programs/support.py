"""What the tests of programs share."""

import torch
from torch import nn

import globalmode as gm
from globalmode.programs import calls
from tests.core.support import same

WARM = 4
"""The first call of a module that is replayed."""


class Net(nn.Module):
    """`twist(net, hidden)` stands between its two layers."""

    scale = 1.0

    def __init__(self, twist=None):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(4, 6), nn.LeakyReLU(0.1), nn.Linear(6, 2)
        self.drop = nn.Dropout(0.5)
        self.register_buffer("shift", torch.ones(6))
        self.twist = twist
        self.eval()

    def forward(self, x):
        hidden = self.act(self.first(x)) * self.scale + self.shift + torch.arange(6, device=x.device) / 7
        return self.second(self.drop(hidden if self.twist is None else self.twist(self, hidden))).tanh()


def compare(script, block=gm.global_mode, **tolerances):
    """`script()` gives in a block what it gives in one process. Returns the trace of the block."""
    torch.manual_seed(0)
    expected = script(), torch.rand(())
    torch.manual_seed(0)
    with gm.trace() as log, block():
        actual = script()
    same((actual, torch.rand(())), expected, **tolerances)
    return log


def programs_of(module):
    return [program for site in calls.sites_of(module).values() for program in site.programs]

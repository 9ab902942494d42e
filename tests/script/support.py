"""What the tests of effects and files share."""

import time

import torch

import globalmode as gm
from globalmode.comm import objects


def lag(rank):
    """Hold one rank back, so that a missing meeting shows."""
    if gm.rank() == rank:
        time.sleep(0.1)


def split(rows=5):
    whole = torch.arange(rows * 2.0).view(rows, 2)
    return whole, gm.to_global(whole, gm.placement("cpu"), gm.sbp.split(0))


def is_same_on_all_ranks(value):
    return all(other == value for other in objects.all_gather_object(value))

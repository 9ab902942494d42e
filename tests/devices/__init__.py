"""The library's device paths, on the simulated device."""

import functools

import torch

from tests import simulated_device
from tests.harness import on_ranks


def on_devices(*world_sizes):
    """As `on_ranks`, where each rank has a simulated device."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            simulated_device.install()
            torch.manual_seed(0)
            test(*args, **kwargs)

        return on_ranks(*world_sizes, pool="sim")(run)

    return decorate

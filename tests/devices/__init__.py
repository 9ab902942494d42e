"""The library's device paths, on the simulated device and the simulated GPUs."""

import functools
import inspect

import torch

from tests import simulated_cuda, simulated_device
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


def on_gpus(*world_sizes, gpus=4):
    """As `on_ranks`, on one machine with simulated GPUs. Tensors need no gradient there."""

    def decorate(test):
        @functools.wraps(test)
        def run(cuda_guard, **kwargs):
            simulated_cuda.install(cuda_guard, gpus)
            torch.manual_seed(0)
            with torch.no_grad():
                test(**kwargs)

        own = inspect.Parameter("cuda_guard", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        run.__signature__ = inspect.Signature([own, *inspect.signature(test).parameters.values()])
        return on_ranks(*world_sizes, pool=f"{gpus} GPUs")(run)

    return decorate

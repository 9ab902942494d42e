"""Turning what PyTorch code does with a global tensor into commands for the engine.

`torch_function` sees each call above autograd, `torch_dispatch` each aten op below it, and `methods` the
reads that must not depend on either hook. `redistribute` and `gradients` tie the commands into autograd.
"""

from globalmode.dispatch import methods, workers
from globalmode.tensor.global_tensor import GlobalTensor

__all__ = ["GlobalTensor"]

methods.install()
workers.install()

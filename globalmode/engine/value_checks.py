"""Ops that refuse some values, such as a token outside the vocabulary, which only one rank may hold.

On the CPU one process raises at the op, so the ranks ask each other right after it. An accelerator reports
such an error later and cannot go on, in one process too. Any other error reaches the ranks at their next
collective; see `agreement.raise_everywhere`.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import Op
from globalmode.arguments import name_of
from globalmode.comm import agreement

_OF_INDICES = re.compile(
    r"embedding|_?(unsafe_)?index(_\w+)?|gather|scatter(_\w*)?|take|put_?|nll_loss(2d)?_forward"
    r"|multi_margin_loss|multilabel_margin_loss_forward|max_unpool.d"
)
_OF_DIVISORS = re.compile(r"(floor_divide|remainder|fmod|div)_?")
_OF_FLOATS = re.compile(
    r"binary_cross_entropy|mvlgamma_?|cholesky(_inverse)?|_?linalg_(eig\w*|svd|lstsq|pinv|ldl_solve|lu_solve)"
)
KNOWN_NAMESPACES = ("aten", "globalmode_kernels")
"""Any other library's op may refuse values. Our kernels refuse none that only one rank holds."""

made = 0
"""Counts calls of `make`. A compiled graph learns from it whether it needs a check."""


def is_needed(op: Op, tensors: Sequence[Tensor]) -> bool:
    """Whether the op can fail on the values of these operands, here and now."""
    name = name_of(op)
    is_integer = [not (t.is_floating_point() or t.is_complex() or t.dtype == torch.bool) for t in tensors]
    if any(tensor.device.type != "cpu" for tensor in tensors):
        return False
    if _OF_DIVISORS.fullmatch(name):
        return all(is_integer) and len(tensors) > 1
    if _OF_INDICES.fullmatch(name):
        return any(is_integer[1:])
    return bool(_OF_FLOATS.fullmatch(name)) or op.namespace not in KNOWN_NAMESPACES


def make() -> None:
    """Raise here what another rank's rows have raised. A backward pass checks no values of its own."""
    global made
    made += 1
    if agreement.is_in_step() and not _torch.in_backward():
        agreement.check()

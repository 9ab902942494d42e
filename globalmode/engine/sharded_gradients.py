"""Reduce-scattering the gradient of a sharded weight while the backward pass goes on.

One sum is under way at a time, so a rank holds at most two whole gradients.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.boxing import background
from globalmode.comm import agreement, transport, world
from globalmode.tensor import strides
from globalmode.tensor.gathering import as_run, runs_of
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.pieces import before_use, can_watch, mark_written, piece_of
from globalmode.tensor.replicas import identity_of, with_identity
from globalmode.tensor.spec import TensorSpec, describe
from globalmode.tensor.wrapping import wrap

_under_way = ExitStack()


def can_start(spec: TensorSpec, into: Tensor | None = None) -> bool:
    """Whether a sum can go into a new tensor of this dense spec, or `into` an existing one."""
    finish()
    is_fit = into is None or (isinstance(into, GlobalTensor) and spec_of(into) is spec and can_watch(into))
    return is_fit and runs_of(spec) is not None


def start(term: Tensor, spec: TensorSpec, into: Any, overwrite: bool) -> GlobalTensor:
    """A tensor of `spec` with the sum of each rank's whole `term`. Using it waits for that sum."""
    runs, wire = runs_of(spec), transport.carries(spec.device.type, spec.device.type)
    assert runs is not None
    try:
        if not strides.same_order(spec.shape, term.stride(), spec.stride) or term.is_conj() or term.is_neg():
            term = term.new_empty_strided(spec.shape, spec.stride).copy_(term)
        pending = background.ReduceScatter(as_run(term.detach()), runs, wire)
        result: GlobalTensor = wrap(spec.empty(), spec) if into is None else into
    except Exception as error:
        agreement.raise_everywhere(error)
    detail = f"{describe(term.dtype, spec.shape)} to a sharded weight"
    agreement.meet(world.link(), f"reduce_scatter of {detail}", {})
    background.start("reduce_scatter", detail, [pending], wire)
    piece = piece_of(result)

    def deliver() -> None:
        with _torch.no_torch_function(), torch.no_grad():
            pending.add_to(as_run(piece), overwrite=overwrite or into is None)
            mark_written(written)

    # A second name, since autograd would copy a gradient that anything else refers to.
    written = with_identity(identity_of(result))
    _under_way.callback(deliver)
    _under_way.enter_context(before_use(written, finish))
    return result


def finish() -> None:
    _under_way.close()

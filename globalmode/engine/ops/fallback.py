"""The way that is always right: gather the operands and run the op as one process would."""

from typing import Any

from torch import Tensor

from globalmode._torch import Op
from globalmode.arguments import Args, Kwargs, operands, replaced, substituted, written
from globalmode.comm import tracing
from globalmode.engine import alignment, op_log
from globalmode.engine.placements import shared_placement
from globalmode.tensor.global_tensor import GlobalTensor
from globalmode.tensor.metadata import is_direct, spec_of
from globalmode.tensor.pieces import mark_written, piece_in, piece_of, whole_of, write
from globalmode.tensor.sharding import everywhere
from globalmode.tensor.wrapping import owned, rebind, wrap_whole


def run_whole(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run on every rank of the world, so that plain tensors and generators stay equal."""
    tensors = operands(args, kwargs)
    placement = shared_placement(tensors)
    targets = {id(tensors[position]) for position in written(op, args, kwargs)}
    wholes = {id(tensor): tensor for tensor in tensors}
    copied = []
    for key, tensor in wholes.items():
        if isinstance(tensor, GlobalTensor):
            spec = spec_of(tensor)
            sharding = everywhere(spec.device.type, spec.layout.shape)
            if spec.sharding == sharding and is_direct(tensor):
                wholes[key] = piece_of(tensor).detach() if key in targets else piece_of(tensor)
            else:
                held = piece_of(tensor) if key in targets else None
                wholes[key] = owned(piece_in(tensor, sharding), spec.with_sharding(sharding), held)
                copied.append(key)

    new_args, new_kwargs = substituted(args, kwargs, [wholes[id(tensor)] for tensor in tensors])
    result = op(*(alignment.aligned(op, new_args) if alignment.is_needed(op) else new_args), **new_kwargs)

    originals = {}
    for tensor in {id(tensor): tensor for tensor in tensors if id(tensor) in targets}.values():
        whole = wholes[id(tensor)]
        originals[id(whole)] = tensor
        if not isinstance(tensor, GlobalTensor):
            continue
        if whole.shape != tensor.shape:  # an out= that was resized
            resized = wrap_whole(whole, placement)
            assert isinstance(resized, GlobalTensor)
            rebind(tensor, resized)
        elif id(tensor) in copied:
            write(tensor, whole, everywhere(whole.device.type, tuple(whole.shape)))
        else:
            mark_written(tensor)

    def wrapped(output: Tensor) -> Tensor:
        return originals[id(output)] if id(output) in originals else wrap_whole(output, placement)

    return replaced(result, wrapped)


def pack_sequence(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`pack_padded_sequence`. The batch sizes stay plain, since backward reads them straight from memory."""
    op_log.mark(op)
    if any(isinstance(t, GlobalTensor) and not t.global_layout.is_broadcast for t in operands(args, kwargs)):
        tracing.record_fallback(str(op))
    data, batch_sizes = run_whole(op, args, kwargs)
    return data, whole_of(batch_sizes)

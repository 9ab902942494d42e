"""The way that is always right: gather the operands and run the op as one process would."""

from typing import Any

from torch import Tensor

from globalmode._torch import Op
from globalmode.dispatch.arguments import (
    Args,
    Kwargs,
    operands,
    replaced,
    shared_placement,
    substituted,
    written,
)
from globalmode.tensor.base import GlobalTensor, rebind, wrap_whole
from globalmode.tensor.crossings import owned
from globalmode.tensor.sharding import everywhere


def run_whole(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run on every rank of the world, so that plain tensors and generators stay equal."""
    tensors = operands(args, kwargs)
    placement = shared_placement(op, tensors)
    targets = {id(tensors[position]) for position in written(op, args, kwargs)}
    wholes = {id(tensor): tensor for tensor in tensors}
    copied = []
    for key, tensor in wholes.items():
        if isinstance(tensor, GlobalTensor):
            part = tensor._part
            sharding = everywhere(part.form.device.type, part.form.layout.shape)
            if part.form.sharding == sharding and part.is_direct:
                wholes[key] = part.read().detach() if key in targets else part.read()
            else:
                held = part.read() if key in targets else None
                wholes[key] = owned(part.moved(sharding), part.form.with_sharding(sharding), held)
                copied.append(key)

    new_args, new_kwargs = substituted(args, kwargs, [wholes[id(tensor)] for tensor in tensors])
    result = op(*new_args, **new_kwargs)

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
            tensor._part.assign(whole, everywhere(whole.device.type, tuple(whole.shape)))
        else:
            tensor._part.written()

    def wrapped(output: Tensor) -> Tensor:
        return originals[id(output)] if id(output) in originals else wrap_whole(output, placement)

    return replaced(result, wrapped)

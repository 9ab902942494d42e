"""Turning a module's tensors into global ones while they stay the same Python objects.

Optimizers, tied layers and hooks refer to those objects, and so go on working.
"""

import gc
import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode._torch import swapping
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.tensor.global_tensor import attributes_of, swap_shards
from globalmode.tensor.metadata import spec_of
from globalmode.tensor.sharding import Sharding


def become(tensor: Tensor, value: GlobalTensor) -> tuple[Tensor, Tensor]:
    """Make the leaf `tensor` be `value`. Returns what it was, which a graph may still use, and what it is.

    The second is the same object as `tensor`, unless torch refuses that.
    """
    cls, is_parameter, attributes = type(tensor), isinstance(tensor, nn.Parameter), attributes_of(tensor)
    value.requires_grad_(tensor.requires_grad)
    if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        value.grad_dtype = tensor.grad_dtype
    tensor.grad = None
    former: Any
    former, new = (value, tensor) if swapping.swap(tensor, value) else (tensor, value)
    if former is value:
        swap_shards(tensor, value)
    if former is value and not issubclass(cls, GlobalTensor):
        former.__class__ = Tensor  # type: ignore[assignment]
    new.__class__ = _global_class(cls)
    vars(new).update(attributes)
    if is_parameter:
        swapping.mark_as_parameter(new)
    if former.requires_grad and swapping.is_in_use(former):
        former.register_post_accumulate_grad_hook(lambda former: _pass_gradient_on(former, new))
    return former, new


def gradient_sharding(tensor: Any) -> Sharding:
    return spec_of(tensor).sharding.summed()


def _pass_gradient_on(former: Tensor, tensor: Tensor) -> None:
    """A forward pass from before the conversion still trains the weight."""
    grad, former.grad = former.grad, None
    if grad is not None and tensor.requires_grad:
        torch.autograd.backward(tensor, redistribute.resharded(grad, gradient_sharding(tensor)))


@cache
def _global_class(cls: type[Tensor]) -> type[GlobalTensor]:
    """`GlobalTensor`, or for a subclass of `Parameter` a class that derives from both."""
    if cls in (Tensor, nn.Parameter):
        return GlobalTensor
    if issubclass(cls, GlobalTensor):
        return cls

    def construct(_: type, *args: Any, **kwargs: Any) -> Tensor:
        return cls(*args, **kwargs)

    def deep_copy(self: GlobalTensor, memo: dict[int, Any]) -> GlobalTensor:
        result = GlobalTensor.__deepcopy__(self, memo)
        result.__class__ = type(self)
        return result

    members = {"__module__": cls.__module__, "__new__": construct, "__deepcopy__": deep_copy}
    return type(cls.__name__, (GlobalTensor, cls), members)


def update_holders(modules: Iterable[nn.Module], replaced: list[tuple[Tensor, Tensor]]) -> None:
    """Give the new tensors to whoever still holds the former ones.

    Scripted modules always do, also a scripted twin of an eager module. Other modules and optimizers do
    where a tensor could not stay the same object. Left so, they would silently train the wrong tensor.
    """
    if not replaced:
        return
    new = {id(former): tensor for former, tensor in replaced}
    holder: Any
    for holder in itertools.chain(modules, gc.get_objects()):  # the latter lacks frozen objects
        cls = type(holder)  # isinstance would wake lazy proxies
        if issubclass(cls, torch.jit.ScriptModule):
            swapping.replace_in_script(holder, new)
        elif issubclass(cls, nn.Module) and "training" in vars(holder):
            for table in _torch.own_tensors(holder):
                table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})
        elif issubclass(cls, torch.optim.Optimizer) and "param_groups" in vars(holder):
            for group in holder.param_groups:
                group["params"][:] = [new.get(id(old), old) for old in group["params"]]
            for old in [old for old in holder.state if id(old) in new]:
                holder.state[new[id(old)]] = holder.state.pop(old)

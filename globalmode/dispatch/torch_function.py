"""`__torch_function__`: offering each call to the engine's fast path, before autograd sees it."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from globalmode import _torch
from globalmode._torch import is_jit_tracing, no_subclass_function
from globalmode.arguments import Args, Kwargs, replaced
from globalmode.dispatch import optimizer_ops, recurrent, stages, subclasses
from globalmode.dispatch.redistribute import keep_backward_on_this_thread
from globalmode.dispatch.reused_weights import scattered_early
from globalmode.engine import commands
from globalmode.engine.commands import Declined, call_function
from globalmode.function_traits import BACKWARD, TRAITS, Traits, traits_of
from globalmode.tensor.global_tensor import GlobalTensor

_NO_KWARGS: Kwargs = {}
_NEEDS_DISPATCH = Declined.NEEDS_DISPATCH


def torch_function(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    return call(func, args, kwargs)


def call(func: Any, args: Args, kwargs: Kwargs | None) -> Any:
    """Make a call that has a global tensor among its arguments."""
    traits, kwargs = TRAITS.get(func) or traits_of(func), kwargs or _NO_KWARGS
    if traits.is_question:
        with no_subclass_function():
            return func(*args, **kwargs)
    result = call_function(func, args, kwargs)
    if type(result) is not Declined:
        return result
    if result is not _NEEDS_DISPATCH:
        if result is Declined.HAS_SUBCLASS:
            return subclasses.call_whole(func, traits, args, kwargs)
        return call(func, *stages.with_copies(args, kwargs, stages.meet(traits, args, kwargs)))
    with no_subclass_function():
        if traits.reads_memory:
            args, kwargs = _with_plain_integers(traits, args, kwargs)
        if is_jit_tracing():
            return func(*args, **kwargs)
        if func in BACKWARD:
            keep_backward_on_this_thread()
            with scattered_early(func, args, kwargs), _torch.backward_under(nullcontext()):
                return func(*args, **kwargs)
        if func is one_hot:
            _check_classes(*args, **kwargs)
        if traits.name in optimizer_ops.HANDLERS and len(args) > 1:
            return optimizer_ops.HANDLERS[traits.name](func, args, kwargs)
        if traits.has_state:
            args = recurrent.with_split_state(traits.name, args)
        return func(*args, **kwargs)


def _with_plain_integers(traits: Traits, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """torch reads lengths and indices for some functions straight from memory, which we do not have."""

    def plain(tensor: GlobalTensor) -> Tensor:
        with _torch.unseen():
            return (
                tensor if tensor.dtype.is_floating_point or tensor.dtype.is_complex else commands.read(tensor)
            )

    keep = 0 if traits.name.startswith("sparse") else 1
    new_args = (*args[:keep], *replaced(tuple(args[keep:]), plain, GlobalTensor))
    return new_args, {name: replaced(value, plain, GlobalTensor) for name, value in kwargs.items()}


def _check_classes(input: Tensor, num_classes: int = -1) -> None:
    """On a subclass, `one_hot` gives zeros for a class out of range. So try it on the plain extremes."""
    if isinstance(input, GlobalTensor) and input.dtype == torch.int64 and input.numel():
        one_hot(commands.read(torch.stack(input.aminmax())), num_classes)  # type: ignore[arg-type]

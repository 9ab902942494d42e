"""Tensors that the script makes from weights at each call: a cast, `weight_norm`, a merged LoRA.

A program makes them on every rank anyway. Op by op the leader makes them alone, and notes how, so that the
followers can make theirs from the copies that they have. That assumes that neither the result nor the weights
have changed since, which their stamps tell. If one has, the result's bytes are sent.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from globalmode import _torch
from globalmode.arguments import Args, Kwargs, operands, replaced
from globalmode.comm import world
from globalmode.dispatch import flops
from globalmode.function_traits import words
from globalmode.leader import freshness
from globalmode.mode import context
from globalmode.tensor.plain_marks import has_memory

_METHODS = words(
    """to type type_as float half bfloat16 contiguous add sub mul div neg exp sqrt pow matmul mm norm mean var
    __matmul__ __rsub__ __rtruediv__ __pow__"""
)
_FUNCTIONS = [torch.cat, torch.add, torch.mul, torch.exp, torch.matmul, torch.mm, _torch.weight_norm]
_CASTING = [F.linear, F.multi_head_attention_forward, *flops.CONVOLUTIONS, *flops.TRANSPOSED_CONVOLUTIONS]
_DEEPEST = 8  # A running average is made from itself, step after step.


class Recipe(NamedTuple):
    """A call, with a `Part` for each of its tensors."""

    func: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: tuple[tuple[str, torch.dtype], ...]
    depth: int


class Part:
    """A view of what a recipe makes, or of a tensor. It must not keep that tensor alive."""

    def __init__(self, view: Tensor, recipe: Recipe | None) -> None:
        self.geometry = tuple(view.shape), view.stride(), view.storage_offset()
        self.source: Any = recipe
        if recipe is None:
            base = _torch.base(view)
            self.source = ref(view if base is None or base.dtype is not view.dtype else base)
            self.serial = (freshness.stamp_of(view) or freshness.new_stamp(view)).serial

    def is_unchanged(self) -> bool:
        if type(self.source) is Recipe:
            return is_unchanged(self.source)
        stamp = None if (tensor := self.source()) is None else freshness.stamp_of(tensor)
        return stamp is not None and stamp.serial == self.serial

    def __reduce__(self) -> tuple[Any, ...]:
        """On a follower, it is the tensor."""
        if type(self.source) is Recipe:
            return _view, (self.source, *self.geometry)
        return Tensor.as_strided, (self.source(), *self.geometry)


def is_unchanged(recipe: Recipe) -> bool:
    parts: list[Part] = []
    replaced((recipe.args, tuple(recipe.kwargs.values())), parts.append, Part)
    return all(part.is_unchanged() for part in parts)


def made(recipe: Recipe) -> Tensor:
    """On a follower."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        for kind in {"cpu", *(tensor.device.type for tensor in operands(recipe.args, recipe.kwargs))}:
            dtype = dict(recipe.autocast).get(kind)
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
        return recipe.func(*recipe.args, **recipe.kwargs)


def _view(recipe: Recipe, *geometry: Any) -> Tensor:
    return made(recipe).as_strided(*geometry)


@functools.cache
def watch() -> None:
    context.wrap_handlers([*(getattr(Tensor, name) for name in _METHODS), *_FUNCTIONS], _noting)
    context.wrap_handlers(_CASTING, _casting_first)


def _noting(make: Callable[[Args, Kwargs], Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = make(args, kwargs)
    if type(result) is Tensor and world.is_led and not world.is_child and not _torch.is_intercepted():
        with _torch.no_torch_function():
            _note(func, args, kwargs, result)
    return result


def _note(func: Any, args: Args, kwargs: Kwargs, result: Tensor) -> None:
    tensors = operands(args, kwargs)
    if not any(map(_may_be_weight, tensors)) or "out" in kwargs or not has_memory(result):
        return
    for tensor in tensors:
        is_ordinary = type(tensor) in (Tensor, nn.Parameter) and has_memory(tensor) and tensor.numel()
        if not is_ordinary or tensor.is_conj() or tensor.is_neg() or tensor.device != result.device:
            return
        if tensor.untyped_storage() is result.untyped_storage():
            return
    recipes = {id(tensor): _recipe_of(tensor) for tensor in tensors}
    shapes = {t.shape for t in tensors if recipes[id(t)] is not None or is_weight(t)}  # A mask has one too.
    depth = 1 + max((recipe.depth for recipe in recipes.values() if recipe is not None), default=0)
    if shapes and depth <= _DEEPEST and all(tensor.shape in shapes or not tensor.ndim for tensor in tensors):
        given = replaced((tuple(args), tuple(kwargs.values())), lambda t: Part(t, recipes[id(t)]))
        recipe = Recipe(func, given[0], dict(zip(kwargs, given[1])), _torch.autocast_dtypes(), depth)
        freshness.new_stamp(result).recipe = recipe, result.dtype


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(_torch.base(tensor), nn.Parameter)


def _may_be_weight(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor:
        return type(tensor) is nn.Parameter
    return is_weight(tensor) or (_torch.has_storage(tensor) and freshness.was_stamped(tensor))


def _recipe_of(tensor: Tensor) -> Recipe | None:
    stamp = None if is_weight(tensor) else freshness.stamp_of(tensor)
    recipe, dtype = (stamp and stamp.recipe) or (None, None)
    return recipe if dtype is tensor.dtype else None


def _casting_first(make: Callable[[Args, Kwargs], Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Autocast's own casts are out of sight. Followers make them too, but only in a call that they repeat."""
    is_repeated = not torch.is_grad_enabled() and func is not F.multi_head_attention_forward
    if is_repeated or not world.is_led or not (dtypes := dict(_torch.autocast_dtypes())):
        return make(args, kwargs)

    def cast(weight: Any) -> Any:
        with _torch.no_torch_function():
            is_fixed = _may_be_weight(weight) and not (weight.requires_grad and torch.is_grad_enabled())
            if not is_fixed or weight.dtype is not torch.float32 or weight.device.type not in dtypes:
                return weight
            arguments = weight, dtypes[weight.device.type]
            return _noting(lambda args, kwargs: Tensor.to(*args), Tensor.to, arguments, {})

    # Attention's other weights are joined to activations, and not cast.
    weights = (5, 6, 11, 12) if func is F.multi_head_attention_forward else (1, 2)
    return make([cast(value) if at in weights else value for at, value in enumerate(args)], kwargs)

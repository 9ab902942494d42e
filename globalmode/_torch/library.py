"""The private APIs behind `torch.library.custom_op`. A `definition` is what that function returns."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from globalmode._torch import _fake_mode, is_tracing_for_compiler, tree_flatten, tree_map

Kernel = Callable[..., Any]
"""Takes the remaining dispatch keys, and then the op's arguments."""


@contextmanager
def replacing_kernels() -> Iterator[None]:
    """Silence the dispatcher's warning that an op had another kernel for the same key."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        yield


def set_kernel(definition: Any, key: str, kernel: Kernel) -> None:
    """Unlike `Library.impl`, this leaves the key open to `torch.library.register_autocast` and the like."""
    with replacing_kernels():
        definition._lib.m.impl(definition._name, key, kernel, True)


def registered_fake(definition: Any) -> Any:
    return definition._abstract_fn


def registered_backward(definition: Any) -> Any:
    return definition._backward_fn


def autograd_kernel(definition: Any, formulas: Any) -> Kernel:
    """torch's own kernel for the Autograd key, with the backward that the definition `formulas` has."""
    return torch._library.autograd.make_autograd_impl(definition._opoverload, formulas)


def run_kernel(definition: Any, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op's implementation for a device, past every other dispatch key."""
    key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return definition._opoverload.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


@cache
def autocast_keys() -> dict[str, Any]:
    """The dispatch key of each type of device that has autocast, by the suffix of the key's name."""
    keys = torch.DispatchKey.__members__
    return {name.removeprefix("Autocast"): key for name, key in keys.items() if name.startswith("Autocast")}


def autocast_dtypes() -> tuple[tuple[str, torch.dtype], ...]:
    """The types of device for which autocast is on, each with its dtype."""
    extension = torch._C._get_privateuse1_backend_name()
    names = (extension if name == "PrivateUse1" else name.lower() for name in autocast_keys())
    return tuple((name, torch.get_autocast_dtype(name)) for name in names if torch.is_autocast_enabled(name))


def is_recorded(tensors: Sequence[Tensor]) -> bool:
    """Whether these fake tensors stand for values in a graph, and do not just ask for shapes."""
    modes = {getattr(tensor, "fake_mode", None) for tensor in tensors} - {None}
    return is_tracing_for_compiler() or bool(modes and _fake_mode() not in modes)


def reading_values() -> AbstractContextManager[Any]:
    """A context for `item()` within one node of Dynamo's graph, which may not otherwise read a value."""
    context = torch._guards.TracingContext.try_get()
    symbols = getattr(getattr(context, "fake_mode", None), "shape_env", None)
    if symbols is None or torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None:
        return nullcontext()
    return symbols.ignore_fresh_unbacked_symbols()  # type: ignore[no-any-return]


def tangent(tensor: Tensor) -> Tensor | None:
    """The tensor's forward-mode derivative. A captured graph enters level 0 without telling Python."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    if forward_ad._current_level < 0 and not any(level.key().name == "Jvp" for level in levels):
        return None
    return forward_ad.unpack_dual(tensor, level=0).tangent  # type: ignore[no-any-return]


def apply_vmap(definition: Any, rule: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the op would do if `rule` had been given to `register_vmap`."""
    level: Any = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()
    helper = torch._functorch.autograd_function.custom_function_call_vmap_helper
    return helper(level, rule, definition._opoverload, *args, **kwargs)


def apply_backward(
    definition: Any,
    formulas: Any,
    keys: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tangents: Sequence[Tensor | None],
) -> Any:
    """What `autograd_kernel` does, in a way that `torch.func` allows. The results get `tangents`."""
    op, had_grad = definition._opoverload, torch.is_grad_enabled()
    filled, keywords = torch._library.utils.fill_defaults(op._schema, args, kwargs)
    tree_spec: Any = None

    def run(ctx: Any) -> tuple[Any, ...]:
        nonlocal tree_spec
        # A Function turns both modes off, and the transforms around this one need them.
        with (
            torch.set_grad_enabled(had_grad),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            result = op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)
            if formulas._setup_context_fn is not None:
                named = {"keyword_only_inputs": keywords} if keywords else {}
                formulas._setup_context_fn(ctx=ctx, inputs=filled, output=result, **named)
        outputs, tree_spec = tree_flatten(result)
        ctx.results_, ctx.backward_, ctx.tangents_ = tree_spec, formulas._backward_fn, tangents
        ctx.is_tensor_ = [[isinstance(item, Tensor) for item in tree_flatten(arg)[0]] for arg in args]
        ctx.needs_ = tree_map(lambda value: isinstance(value, Tensor) and value.requires_grad, tuple(args))
        return tuple(outputs)

    with torch._functorch.utils.enable_single_level_autograd_function():
        tensors = [value for value in tree_flatten(args)[0] if isinstance(value, Tensor)]
        outputs = _Registered.apply(run, *tensors)  # type: ignore[attr-defined]
    return torch.utils._pytree.tree_unflatten(outputs, tree_spec)


class _Registered(torch.autograd.function._SingleLevelFunction):
    """Users keep their own names on `ctx`, so those of this class end in an underscore."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[Any], Any], *tensors: Tensor) -> Any:
        return run(ctx)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        results = torch.utils._pytree.tree_unflatten(grads, ctx.results_)
        flat_needs, ctx.needs_input_grad = ctx.needs_input_grad, ctx.needs_
        try:
            found = ctx.backward_(ctx, *(results if isinstance(results, tuple) else [results]))
        finally:
            ctx.needs_input_grad = flat_needs
        flat = []
        for is_tensor, grad in zip(ctx.is_tensor_, found if isinstance(found, tuple) else [found]):
            items = grad if isinstance(grad, list | tuple) else [grad] * len(is_tensor)
            flat += [item for item, counts in zip(items, is_tensor) if counts]
        return None, *flat

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        return tuple(vars(ctx).pop("tangents_"))


def is_definition(value: object) -> bool:
    return type(value) is torch._library.custom_ops.CustomOpDef


def definition_of(op: Any) -> Any:
    """What `torch.library.custom_op` returned for this op, or None if it was defined another way."""
    return torch._library.custom_ops.OPDEFS.get(op.name())


def signature_of(definition: Any) -> tuple[str, list[str], list[str]]:
    """The schema, the arguments that it writes to, and the names of its tags."""
    op = definition._opoverload
    mutated = [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    return definition._schema, mutated, [tag.name for tag in op.tags]


def kernels_of(definition: Any) -> dict[str | None, Any]:
    """The function for each type of device as it was registered, and under None the one for all others."""
    kernels = definition._backend_fns
    given = {kind: inspect.getclosurevars(inspect.unwrap(kernels[kind])).nonlocals["fn"] for kind in kernels}
    return {None: definition._init_fn} | given

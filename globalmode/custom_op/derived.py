"""The fake implementation and the backward of an op that registers none, both derived from its body."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from globalmode._torch import (
    TorchDispatchMode,
    autograd_restored,
    is_fake,
    library,
    reads_value,
    tree_flatten,
    tree_map,
)
from globalmode.errors import GlobalModeError

Body = Callable[..., Any]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def fake_from(body: Body, op: str) -> Body:
    """Run the body on tensors that have no values."""

    def fake(*args: Any, **kwargs: Any) -> Any:
        try:
            if not library.is_recorded(tensors_in(args)):
                return body(*args, **kwargs)
            # torch.compile has no real result to fall back on, so a body that reads values gets stand-ins.
            # Two different ones show whether the shapes depend on them.
            results = []
            for stand_in in (1, 2):
                with StandIn(stand_in):
                    results.append(body(*args, **kwargs))
            first, second = ([(t.shape, t.dtype) for t in tensors_in(result)] for result in results)
            if first != second:
                raise GlobalModeError("the shape of its result depends on a value")
            return results[0]
        except Exception as error:
            raise GlobalModeError(
                f"{op}() cannot run on tensors without values: {error}\n"
                f"Give the shapes of its results with @{op}.register_fake."
            ) from error

    return fake


class StandIn(TorchDispatchMode):
    """Answers every read of a tensor's value with the same number."""

    def __init__(self, value: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.value = value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not reads_value(func):
            return func(*args, **(kwargs or {}))
        if args[0].dtype == torch.bool:
            return self.value == 1
        return float(self.value) if args[0].is_floating_point() else self.value


class Recomputed:
    """A backward that runs the body again, with autograd watching. Only the inputs are saved."""

    def __init__(self, body: Body, op: str) -> None:
        self.body = body
        self.op = op
        self._as_op: Any = None

    def hide_from_compiler(self, qualname: str, forward_schema: str) -> None:
        """Make this an op of its own where it is traced: a body that reads host inputs cannot be."""
        arguments = forward_schema[1 : forward_schema.rindex(") -> ")]
        schema = f"(Tensor?[] grads_, int[] wanted_, ScalarType? autocast_, {arguments}) -> Tensor[]"

        def run(grads: Any, wanted: list[int], autocast: Any, *args: Any, **keywords: Any) -> Any:
            with autograd_restored(), torch.no_grad():
                args = tree_map(lambda v: v.detach() if isinstance(v, torch.Tensor) else v, args)
                inputs = [tensors_in(args)[at].requires_grad_() for at in wanted]
                found = self._gradients(args, keywords, wanted, grads, autocast)
                results = [tensor.new_zeros(tensor.shape) for tensor in inputs]
                return [out if grad is None else out.copy_(grad) for out, grad in zip(results, found)]

        def fake(grads: Any, wanted: list[int], autocast: Any, *args: Any, **keywords: Any) -> Any:
            return [tensor.new_empty(tensor.shape) for tensor in map(tensors_in(args).__getitem__, wanted)]

        self._as_op = torch.library.custom_op(
            qualname, run, mutates_args=(), schema=schema, tags=(torch.Tag.cudagraph_unsafe,)
        )
        self._as_op.register_fake(fake)

    def setup_context(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        tensors = tensors_in(inputs)
        ctx.save_for_backward(*tensors)
        ctx.wanted = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
        ctx.template = _with_tensors(tuple(inputs), [_Saved()] * len(tensors))
        ctx.keywords = keyword_only_inputs or {}
        device_type = device_of(tensors).type
        ctx.autocast = torch.get_autocast_dtype(device_type) if _is_autocast_on(device_type) else None

    def backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        args, flat = _with_tensors(ctx.template, tensors), tree_flatten(grads)[0]
        if self._as_op is not None and any(map(is_fake, tensors)):
            found = self._as_op(flat, ctx.wanted, ctx.autocast, *args, **ctx.keywords)
        else:
            found = self._gradients(args, ctx.keywords, ctx.wanted, flat, ctx.autocast)
        by_position = dict(zip(ctx.wanted, found))
        nested = _with_tensors(args, [by_position.get(at) for at in range(len(tensors))])
        # The dispatcher drops trailing arguments that equal their defaults, and wants no gradient for them.
        given = args[: len(ctx.needs_input_grad)]
        return tuple(grad if tensors_in(arg) else None for arg, grad in zip(given, nested))

    def _gradients(
        self, args: Any, keywords: Any, wanted: list[int], grads: Any, autocast: torch.dtype | None
    ) -> Sequence[torch.Tensor | None]:
        """The gradient of each tensor whose position among those in `args` is wanted."""
        tensors, create_graph = tensors_in(args), torch.is_grad_enabled()
        device = device_of(tensors)
        # As in the forward pass, whatever autocast is set to now.
        has_autocast = autocast is not None or _is_autocast_on(device.type)
        casting = (
            torch.autocast(device.type, autocast, autocast is not None) if has_autocast else nullcontext()
        )
        with torch.enable_grad(), casting:
            # An alias each, or a tensor that was passed twice would get its whole gradient twice.
            tensors = [t.view_as(t) if at in wanted else t for at, t in enumerate(tensors)]
            outputs = self._rerun(_with_tensors(args, tensors), keywords, device)
        pairs = [
            (output, grad)
            for output, grad in zip(tree_flatten(outputs)[0], grads)
            if isinstance(output, torch.Tensor) and output.requires_grad and grad is not None
        ]
        if not pairs:
            raise self._refusal("its result is not a differentiable PyTorch function of its inputs")
        outputs, grads = zip(*pairs)
        inputs = [tensors[at] for at in wanted]
        if _reaches_other_leaves(outputs, inputs):
            raise self._refusal("it uses a tensor that requires grad but is not one of its inputs")
        return torch.autograd.grad(outputs, inputs, grads, create_graph=create_graph, allow_unused=True)

    def _rerun(self, args: Any, keywords: Any, device: torch.device) -> Any:
        watched = not any(map(is_fake, tensors_in(args))) and device.type != "meta"
        before = _random_states(device) if watched else []
        try:
            outputs = self.body(*args, **keywords)
        except RuntimeError as error:
            raise self._refusal(f"running it with autograd raised: {error}") from error
        if watched and before != _random_states(device):
            raise self._refusal("it draws random numbers, and would draw others this time")
        return outputs

    def _refusal(self, reason: str) -> GlobalModeError:
        return GlobalModeError(
            f"the backward of {self.op}() cannot be derived: {reason}. "
            f"Give one with {self.op}.register_autograd(backward, setup_context=...)."
        )


class _Saved:
    """Marks the place of a tensor that autograd keeps."""


def _with_tensors(args: Any, replacements: Sequence[Any]) -> Any:
    remaining = iter(replacements)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, torch.Tensor | _Saved) else leaf, args)


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _is_autocast_on(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _random_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


def _reaches_other_leaves(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            pending.extend(child for child, _ in node.next_functions)
    return False

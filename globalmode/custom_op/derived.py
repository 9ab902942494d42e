"""The fake implementation and the backward of an op that registers none, both derived from its body."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from globalmode._torch import TorchDispatchMode, is_fake, reads_value, tree_flatten, tree_unflatten
from globalmode.errors import GlobalModeError

Body = Callable[..., Any]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def fake_from(body: Body, op: str) -> Body:
    """Run the body on tensors that have no values."""

    def fake(*args: Any, **kwargs: Any) -> Any:
        try:
            if not any(map(is_fake, tensors_in(args))):
                return body(*args, **kwargs)
            # torch.compile has no real result to fall back on, so a body that reads values gets stand-ins.
            # Two different ones show whether the shapes depend on them.
            results = []
            for stand_in in (1, 2):
                with _StandIn(stand_in):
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


class _StandIn(TorchDispatchMode):
    def __init__(self, value: int) -> None:
        super().__init__()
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

    def setup_context(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        leaves, ctx.structure = tree_flatten(tuple(inputs))
        ctx.positions = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        ctx.wanted = [at for at in ctx.positions if leaves[at].requires_grad]
        ctx.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        ctx.keywords = keyword_only_inputs or {}
        tensors = [leaves[at] for at in ctx.positions]
        ctx.save_for_backward(*tensors)
        ctx.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        ctx.autocast = _autocast_now(ctx.device.type)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        leaves = list(ctx.leaves)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), ctx.autocast():
            for at, tensor in zip(ctx.positions, ctx.saved_tensors):
                # An alias each, or a tensor that was passed twice would get its whole gradient twice.
                leaves[at] = tensor.view_as(tensor) if at in ctx.wanted else tensor
            args = tree_unflatten(leaves, ctx.structure)
            outputs = self._rerun(args, ctx.keywords, ctx.device)
        wanted = [leaves[at] for at in ctx.wanted]
        pairs = [
            (output, grad)
            for output, grad in zip(tree_flatten(outputs)[0], tree_flatten(grads)[0])
            if isinstance(output, torch.Tensor) and output.requires_grad and grad is not None
        ]
        if not pairs:
            raise self._refusal("its result is not a differentiable PyTorch function of its inputs")
        outputs, grads = zip(*pairs)
        if _reaches_other_leaves(outputs, wanted):
            raise self._refusal("it uses a tensor that requires grad but is not one of its inputs")
        found = torch.autograd.grad(outputs, wanted, grads, create_graph=create_graph, allow_unused=True)
        by_position = dict(zip(ctx.wanted, found))
        nested = tree_unflatten([by_position.get(at) for at in range(len(leaves))], ctx.structure)
        # The dispatcher drops trailing arguments that equal their defaults, and wants no gradient for them.
        given = args[: len(ctx.needs_input_grad)]
        return tuple(grad if tensors_in(arg) else None for arg, grad in zip(given, nested))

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


def _autocast_now(device_type: str) -> Callable[[], AbstractContextManager[Any]]:
    if not torch.amp.is_autocast_available(device_type) or not torch.is_autocast_enabled(device_type):
        return nullcontext
    dtype = torch.get_autocast_dtype(device_type)
    return lambda: torch.autocast(device_type, dtype)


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

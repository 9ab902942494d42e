"""An op under `torch.func` and forward-mode differentiation.

torch refuses a custom op in `torch.func.grad`, drops its tangents without a word, and loops in `vmap`. Here
the op's function runs in its place, where the transform can follow it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode._torch import library, overloads, tree_flatten, tree_map
from globalmode._torch.traceable import is_transformed
from globalmode.custom_op.derived import Body, tensors_in
from globalmode.errors import GlobalModeError


class Transforms:
    """The kernels of one definition. `derived` is the backward that it has unless a user registers one."""

    def __init__(self, definition: Any, body: Body, derived: Body | None, label: str) -> None:
        self.definition, self.body, self.derived, self.label = definition, body, derived, label
        arguments = _torch.schema(overloads(definition)[0]).arguments
        self.written = [at for at, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]

    def install(self) -> None:
        self.install_autograd(self.definition)
        library.set_kernel(self.definition, "FuncTorchBatched", self._batched)
        library.set_kernel(self.definition, "FuncTorchVmapMode", self._unbatched)

    def _unbatched(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        rest = keys.remove(torch.DispatchKey.FuncTorchVmapMode)
        return self._with_captured(overloads(self.definition)[0].redispatch, rest, args, kwargs)

    def _with_captured(self, kernel: Body, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The transform follows no input, but it may follow a tensor that the function captures."""
        if not self.written and not self._has_own_backward():
            with suppress(Exception):  # it leaves PyTorch, which the kernel allows
                return self._inline(*args, **kwargs)
        return kernel(keys, *args, **kwargs)

    def _batched(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_own_backward():
            try:
                return self._inline(*args, **kwargs)
            except Exception as error:  # it reads values, say, which the loop allows
                if self.written:  # it may have written already
                    raise self._refusal("vmap", f"it raised: {error}") from error
        return library.apply_vmap(self.definition, self._loop, args, kwargs)

    def install_autograd(self, target: Any) -> None:
        """Give the definition, or its twin for autocast, the definition's derivatives."""
        ordinary = library.autograd_kernel(target, self.definition)

        def autograd(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_transformed():
                if self.written and self._writes_to_graph(args):
                    return self._inline(*args, **kwargs)
                return ordinary(keys, *args, **kwargs)
            is_forward = _any_tangent(tensors_in(args))
            is_reverse = torch.is_grad_enabled() and _torch.any_requires_grad(*args)
            if not is_forward and not (is_reverse and _torch.is_in_transform()):
                return self._with_captured(ordinary, keys, args, kwargs)
            if not (is_reverse and self._has_own_backward()):
                return self._followed(is_forward, args, kwargs)
            results = tree_flatten(self._followed(True, args, kwargs))[0] if is_forward else []
            tangents = [library.tangent(r) if isinstance(r, Tensor) else None for r in results]
            return library.apply_backward(target, self.definition, keys, args, kwargs, tangents)

        library.set_kernel(target, "Autograd", autograd)

    def _inline(self, /, *args: Any, **kwargs: Any) -> Any:
        with library.reading_values():
            return self.body(*args, **kwargs)

    def _has_own_backward(self) -> bool:
        return bool(library.registered_backward(self.definition) != self.derived)

    def _writes_to_graph(self, args: Any) -> bool:
        """torch would leave such a tensor with the gradient of the value that it had before."""
        written = tensors_in([args[at] for at in self.written if at < len(args)])
        return torch.is_grad_enabled() and any(tensor.grad_fn is not None for tensor in written)

    def _followed(self, is_forward: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """The function's result, with the derivatives of its own ops."""
        what = "forward-mode differentiation" if is_forward else "torch.func"
        try:
            result = self._inline(*args, **kwargs)
        except GlobalModeError:
            raise
        except RuntimeError as error:
            raise self._refusal(what, f"it raised: {error}") from error
        # NumPy and foreign kernels raise under torch.func, but elsewhere they just drop the tangents.
        if is_forward and (self._has_own_backward() or not _torch.is_in_transform()):
            floats = [t for t in tensors_in(result) if t.is_floating_point() or t.is_complex()]
            if floats and not _any_tangent(floats):
                raise self._refusal(what, "its result is not a differentiable function of its inputs")
        return result

    def _loop(self, info: Any, in_dims: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A rule for vmap that calls the op on each sample."""
        op: Callable[..., Any] = overloads(self.definition)[0]

        def sample(index: int) -> Any:
            def select(value: Any, dim: int | None) -> Any:
                return value if dim is None else value.select(dim, index)

            return op(*tree_map(select, args, in_dims), **kwargs)

        if not info.batch_size:
            raise self._refusal("vmap", "there is no sample to take the shapes of its results from")
        results = tree_map(lambda *each: torch.stack(each), *map(sample, range(info.batch_size)))
        return results, tree_map(lambda _: 0, results)

    def _refusal(self, what: str, reason: str) -> GlobalModeError:
        ways = {
            "vmap": f", or give a rule with @{self.label}.register_vmap",
            "torch.func": f", or give a backward with {self.label}.register_autograd(...)",
        }
        return GlobalModeError(
            f"{what} cannot follow the function of {self.label}(): {reason.rstrip('.')}. "
            f"Write it in PyTorch ops{ways.get(what, '')}."
        )


def _any_tangent(tensors: list[Tensor]) -> bool:
    return any(library.tangent(tensor) is not None for tensor in tensors)

"""The methods of `GlobalTensor` that issue commands. The class itself lies below the engine."""

import copy
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from globalmode import _torch
from globalmode.dispatch import placed_weights, redistribute, savers
from globalmode.dispatch.torch_dispatch import torch_dispatch
from globalmode.dispatch.torch_function import torch_function
from globalmode.engine import commands
from globalmode.engine.commands import Access
from globalmode.layouts import Placement
from globalmode.tensor.global_tensor import GlobalTensor, attributes_of
from globalmode.tensor.metadata import is_in_shared_memory, is_stored

if TYPE_CHECKING:
    _Self = GlobalTensor
else:
    _Self = object


def install() -> None:
    """Give `GlobalTensor` its two hooks and the methods below."""
    methods = {name: value for name, value in vars(_Methods).items() if isinstance(value, FunctionType)}
    for name, method in methods.items():
        method.__qualname__ = f"GlobalTensor.{name}"
        setattr(GlobalTensor, name, method)
    GlobalTensor.__torch_function__ = classmethod(torch_function)  # type: ignore[assignment,method-assign]
    GlobalTensor.__torch_dispatch__ = classmethod(torch_dispatch)  # type: ignore[assignment]


class _Methods(_Self):
    def to_global(
        self, placement: Placement | None = None, sbp: object = None, *, grad_sbp: object = None
    ) -> GlobalTensor:
        """The same value in another layout. What is left out stays as it is. Differentiable.

        With `grad_sbp`, the gradient that comes back to this tensor has that layout, on this tensor's ranks.
        """
        source = self if grad_sbp is None else redistribute.with_gradient_as(self, grad_sbp)
        return redistribute.relayout(source, placement, sbp)

    def to_local(self, *, copy: bool = False) -> torch.Tensor:
        """This rank's piece, sharing its memory unless `copy`; no elements outside the placement.

        Differentiable. A view whose piece is not one slice of the whole gives a copy, and every rank must
        then make the call.
        """
        with _torch.no_torch_function():
            piece = redistribute.local_piece(self)
            return piece.clone() if copy else piece

    def tolist(self) -> Any:
        return _whole(self).tolist()

    # torch.tensor([x, y]) asks for these with dispatch switched off.

    def item(self) -> Any:
        return _whole(self).item()

    def __bool__(self) -> bool:
        return bool(_whole(self))

    def __int__(self) -> int:
        return int(_whole(self))

    def __index__(self) -> int:
        return _whole(self).__index__()

    def __float__(self) -> float:
        return float(_whole(self))

    def __complex__(self) -> complex:
        return complex(_whole(self))

    def numpy(self, *, force: bool = False) -> Any:
        return _on_memory(self, "numpy", force=force)

    def data_ptr(self) -> int:
        if not (self.global_layout.is_broadcast or is_stored(self)):  # A Triton kernel then runs on all rows.
            commands.report(fallback="Tensor.data_ptr")
        return int(_on_memory(self, "data_ptr"))

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> Any:
        return _on_memory(self, "untyped_storage")

    def storage(self) -> Any:
        return _on_memory(self, "storage")

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return _on_memory(self, "__array__", *args, **kwargs)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _on_memory(self, "__dlpack__", *args, **kwargs)

    def apply_(self, callable: Callable[..., Any]) -> GlobalTensor:
        _on_memory(self, "apply_", callable)
        return self

    def map_(self, other: torch.Tensor, callable: Callable[..., Any]) -> GlobalTensor:
        _on_memory(self, "map_", _whole(other) if isinstance(other, GlobalTensor) else other, callable)
        return self

    def is_shared(self) -> bool:
        with _torch.no_torch_function():
            return is_in_shared_memory(self)

    def share_memory_(self) -> GlobalTensor:
        _on_memory(self, "share_memory_")
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with _torch.no_torch_function():
            if self.grad_fn is None:
                return repr(_plain_leaf(self, _whole(self)))
            return _torch.add_repr_suffix(
                repr(_whole(self)), f"grad_fn=<{self.grad_fn.name().split('::')[-1]}>"
            )

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(_whole(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _torch.no_torch_function():
            plain = _plain_leaf(self, commands.read(self, Access.SAVED))
            vars(plain).update(attributes_of(self))
            vars(plain).pop("_is_param", None)
            return plain.__reduce_ex__(protocol)

    def __copy__(self) -> GlobalTensor:
        result = self.detach().requires_grad_(self.requires_grad)
        assert isinstance(result, GlobalTensor)
        vars(result).update(attributes_of(self))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> GlobalTensor:
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the autograd graph support deepcopy.")
        with _torch.no_torch_function():
            result = memo[id(self)] = commands.deep_copy(self, memo)
            result.requires_grad_(self.requires_grad)
        if placed_weights.is_weight(self):
            placed_weights.mark(result)
        if not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        vars(result).update(copy.deepcopy(attributes_of(self), memo))
        return result


def _whole(tensor: GlobalTensor) -> Tensor:
    with _torch.unseen():
        return commands.read(tensor).detach()


def _on_memory(tensor: GlobalTensor, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call a method that hands out memory, through which a write must reach the global tensor."""
    with _torch.unseen():
        memory = savers.memory_of(tensor).detach().requires_grad_(tensor.requires_grad)
        return getattr(memory, method)(*args, **kwargs)


def _plain_leaf(tensor: GlobalTensor, whole: Tensor) -> Tensor:
    """`whole` as a leaf, which requires a gradient or is a parameter if `tensor` does or is."""
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(whole, tensor.requires_grad)
    return whole.requires_grad_(tensor.requires_grad)

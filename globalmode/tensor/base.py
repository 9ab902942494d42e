"""The tensor subclass, and wrapping pieces in it."""

import copy
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from globalmode import _torch
from globalmode._torch import make_wrapper
from globalmode.comm import world
from globalmode.layouts import Layout, Placement
from globalmode.sbp import Sbp
from globalmode.tensor import strides
from globalmode.tensor.form import KNOWN_WEIGHTS, NO_BITS, Form, broadcast_form, can_be_global
from globalmode.tensor.part import Part
from globalmode.tensor.window import Window


class GlobalTensor(torch.Tensor):
    """A tensor whose value is spread over the ranks of a placement.

    It behaves as the whole tensor would in one process: `.shape` is the whole shape, ops give the whole
    tensor's results, and reading it (`print`, `item`, `numpy`, pickling) gives the whole value. Ops and
    reads may communicate, so every rank must make them.
    """

    _part: Part

    def __new__(cls, *args: Any, **kwargs: Any) -> "GlobalTensor":
        raise TypeError("make a GlobalTensor with gm.to_global(), gm.from_local() or under global_mode().")

    @property
    def placement(self) -> Placement:
        return self._part.form.layout.placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self._part.form.layout.sbp

    @property
    def global_layout(self) -> Layout:
        """The placement, the sbp and each rank's extents."""
        return self._part.form.layout

    def to_global(self, placement: Placement | None = None, sbp: object = None) -> "GlobalTensor":
        """The same value in another layout. What is left out stays as it is. Differentiable."""
        from globalmode.tensor.crossings import relayout

        return relayout(self, placement, sbp)

    def to_local(self) -> torch.Tensor:
        """This rank's piece, sharing its memory; no elements outside the placement. Differentiable.

        A view whose piece is not one slice of the whole gives a copy, and every rank must then make the call.
        """
        from globalmode.tensor.crossings import local_piece

        return local_piece(self)

    # Answered here, these cost no trip through __torch_function__.

    if not TYPE_CHECKING:
        shape = property(lambda self: self._part.form.shape)
        dtype = property(lambda self: self._part.form.dtype)
        device = property(lambda self: self._part.form.device)
        ndim = property(lambda self: len(self._part.form.shape))

        def dim(self):
            return len(self._part.form.shape)

        def size(self, dim=None):
            shape = self._part.form.shape
            return shape if dim is None else shape[dim]

    # Reading

    def _whole(self) -> torch.Tensor:
        with _torch.no_torch_function():
            return self._part.whole().detach()

    def _plain_copy(self) -> torch.Tensor:
        """A leaf with this value that loads without globalmode."""
        with _torch.no_torch_function():
            form = self._part.form
            stride = strides.dense(form.shape, form.stride)
            whole = torch.empty_strided(form.shape, stride, dtype=form.dtype, device=form.device)
            whole.copy_(self._part.whole())
            if isinstance(self, torch.nn.Parameter):
                return torch.nn.Parameter(whole, self.requires_grad)
            return whole.requires_grad_(self.requires_grad)

    def _exposed(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method that hands out memory, through which a write must reach this tensor."""
        with _torch.no_torch_function():
            return getattr(self._part.expose().detach().requires_grad_(self.requires_grad), name)(
                *args, **kwargs
            )

    def tolist(self) -> Any:
        return self._whole().tolist()

    # torch.tensor([x, y]) asks for these with dispatch switched off.

    def item(self) -> Any:
        return self._whole().item()

    def __bool__(self) -> bool:
        return bool(self._whole())

    def __int__(self) -> int:
        return int(self._whole())

    def __index__(self) -> int:
        return self._whole().__index__()

    def __float__(self) -> float:
        return float(self._whole())

    def __complex__(self) -> complex:
        return complex(self._whole())

    def numpy(self, *, force: bool = False) -> Any:
        return self._exposed("numpy", force=force)

    def data_ptr(self) -> int:
        return int(self._exposed("data_ptr"))

    def untyped_storage(self) -> Any:
        return self._exposed("untyped_storage")

    def storage(self) -> Any:
        return self._exposed("storage")

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed("__array__", *args, **kwargs)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed("__dlpack__", *args, **kwargs)

    def apply_(self, callable: Callable[..., Any]) -> "GlobalTensor":
        self._exposed("apply_", callable)
        return self

    def share_memory_(self) -> "GlobalTensor":
        self._exposed("share_memory_")
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with _torch.no_torch_function():
            if self.grad_fn is None:
                return repr(self._plain_copy())
            return _torch.add_repr_suffix(
                repr(self._whole()), f"grad_fn=<{self.grad_fn.name().split('::')[-1]}>"
            )

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self._whole(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __copy__(self) -> "GlobalTensor":
        result = self.detach().requires_grad_(self.requires_grad)
        assert isinstance(result, GlobalTensor)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "GlobalTensor":
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are leaves of the autograd graph support deepcopy.")
        result = self.detach().clone().requires_grad_(self.requires_grad)
        assert isinstance(result, GlobalTensor)
        memo[id(self)] = result
        if not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        attributes = {name: value for name, value in vars(self).items() if name != "_part"}
        vars(result).update(copy.deepcopy(attributes, memo))
        return result

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("importing globalmode.dispatch gives GlobalTensor its ops")


def wrap(piece: torch.Tensor, form: Form) -> GlobalTensor:
    """A global tensor that owns `piece`, which has the form's piece shape and order in memory."""
    return _wrapper(Part(piece, form), 0)


def wrap_view(source: Part, window: Window) -> GlobalTensor:
    part = source.view(window)
    if part.is_inference == source.is_inference:
        return _wrapper(part, window.offset)
    with torch.inference_mode(source.is_inference):  # a view is an inference tensor only if its base is
        part.is_inference = source.is_inference
        return _wrapper(part, window.offset)


def wrap_whole(whole: torch.Tensor, placement: Placement) -> torch.Tensor:
    """A plain tensor that all ranks hold, as a broadcast one that shares its memory, if it can be global."""
    if not can_be_global(whole):
        return whole
    form = broadcast_form(whole, placement)
    return wrap(whole.detach() if world.rank() in placement else form.empty(), form)


def _wrapper(part: Part, offset: int) -> GlobalTensor:
    form = part.form
    tensor: GlobalTensor = make_wrapper(
        GlobalTensor, form.layout.shape, form.stride, offset, *form.wrapper_options
    )
    tensor._part = part
    if form.bits != NO_BITS:
        _torch.set_bits(tensor, form.bits)
    return tensor


def rebind(tensor: GlobalTensor, other: GlobalTensor) -> None:
    """Make `tensor` a second name for the memory, shape and layout of `other`; its autograd state stays."""
    with _torch.no_torch_function():
        alias = wrap_view(other._part, other._part.own_window())
        _torch.data_property.__set__(tensor, alias)
    tensor._part = alias._part


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(tensor, GlobalTensor):
        with _torch.no_torch_function():
            value = value if isinstance(value, GlobalTensor) else wrap_whole(value, tensor.placement)
        if not isinstance(value, GlobalTensor):
            raise TypeError(
                f"a global tensor cannot take a {value.layout} tensor on {value.device} as its data."
            )
        rebind(tensor, value)
    elif isinstance(value, GlobalTensor):
        with _torch.no_torch_function():
            _torch.data_property.__set__(tensor, value._part.expose())
    else:
        _torch.data_property.__set__(tensor, value)
    with _torch.no_torch_function():
        if type(tensor) is torch.nn.Parameter and _torch.has_storage(tensor):  # it may be another view now
            vars(tensor.untyped_storage()).get(KNOWN_WEIGHTS, {}).pop(id(tensor), None)


def guard_data_assignment() -> None:
    """Route `tensor.data = value` through us, from the first global tensor on.

    torch asks no hook of `value`, and would leave a plain tensor pointing at a global one's null memory.
    """
    if "data" not in vars(torch.Tensor):
        torch.Tensor.data = property(_torch.data_property.__get__, _set_data)  # type: ignore[assignment]
        # The compiler too must learn of global tensors now. By name, as that layer builds on this one.
        _torch.when_compiler_loads(lambda: import_module("globalmode.compiling.frontend").install())

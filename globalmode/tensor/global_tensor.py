"""The tensor subclass. `dispatch.methods` adds the methods that compute or communicate."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch

from globalmode import _torch
from globalmode.layouts import Layout, Placement
from globalmode.sbp import Sbp
from globalmode.tensor.shard import Shard

T = TypeVar("T", bound=torch.Tensor)


class GlobalTensor(torch.Tensor):
    """A tensor whose value is spread over the ranks of a placement.

    It behaves as the whole tensor would in one process: `.shape` is the whole shape, ops give the whole
    tensor's results, and reading it (`print`, `item`, `numpy`, pickling) gives the whole value. Ops and
    reads may communicate, so every rank must make them.
    """

    _shard: Shard
    is_global = True
    is_local = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and "requires_grad" in kwargs:  # `type(weight)(...)`, as Accelerate makes a new one
            return torch.nn.Parameter(args[0], kwargs["requires_grad"])
        raise TypeError("make a GlobalTensor with gm.to_global(), gm.from_local() or under global_mode().")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        GLOBAL_CLASSES.add(cls)

    @property
    def placement(self) -> Placement:
        return self._shard.spec.layout.placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self._shard.spec.layout.sbp

    @property
    def global_layout(self) -> Layout:
        """The placement, the sbp and each rank's extents."""
        return self._shard.spec.layout

    if TYPE_CHECKING:

        def to_global(
            self, placement: Placement | None = None, sbp: object = None, *, grad_sbp: object = None
        ) -> "GlobalTensor": ...
        def to_local(self, *, copy: bool = False) -> torch.Tensor: ...
        def __deepcopy__(self, memo: dict[int, Any]) -> "GlobalTensor": ...

    else:  # Answered here, these cost no trip through __torch_function__.
        shape = property(lambda self: self._shard.spec.shape)
        dtype = property(lambda self: self._shard.spec.dtype)
        device = property(lambda self: self._shard.spec.device)
        ndim = property(lambda self: len(self._shard.spec.shape))

        def dim(self):
            return len(self._shard.spec.shape)

        def size(self, dim=None):
            shape = self._shard.spec.shape
            return shape if dim is None else shape[dim]


GLOBAL_CLASSES: set[type] = {GlobalTensor}
"""`GlobalTensor` and the subclasses that `to_global` makes. A lookup is quicker than `isinstance`."""


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The Python attributes that the user has set on a plain or global tensor."""
    return {name: value for name, value in vars(tensor).items() if name != "_shard"}


def swap_shards(one: torch.Tensor, other: torch.Tensor) -> None:
    """Give each object the other's shard, or none if the other is plain. torch's own fields stay."""
    first, second = vars(one).pop("_shard", None), vars(other).pop("_shard", None)
    for tensor, shard in (one, second), (other, first):
        if shard is not None:
            vars(tensor)["_shard"] = shard


def versioned_with(source: torch.Tensor, tensor: T) -> T:
    """`tensor` with the version counter of `source`, so that autograd notices a write to either of them."""
    with _torch.no_torch_function():
        can_share = _is_ordinary(source) and _is_ordinary(tensor) and source.device == tensor.device
        if not can_share or source.is_inference() or tensor.is_inference():
            return tensor
    result: T = _torch.with_version_of(source, tensor)
    vars(result).update(vars(tensor))
    return result


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in GLOBAL_CLASSES or type(tensor) in (torch.Tensor, torch.nn.Parameter)

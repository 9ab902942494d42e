"""Diffusers' blocks with the kernels inside. This is the only module that imports diffusers.

The classes keep their parents' names, which `device_map` and offloading go by.
"""

from typing import Any

import torch
from diffusers.models import activations, resnet
from torch import nn

from globalmode._torch import is_hooked
from globalmode_kernels.ops.geglu import geglu
from globalmode_kernels.ops.group_norm_silu import group_norm_silu

_RESNET_FORWARD: Any = resnet.ResnetBlock2D.forward
_GEGLU_FORWARD: Any = activations.GEGLU.forward


class ResnetBlock2D(resnet.ResnetBlock2D):
    kernel = "group_norm_silu"

    @staticmethod
    def obstacles(block: nn.Module) -> dict[str, str | None]:
        """The parts that the kernel could serve, each with the reason why it cannot, or None."""
        return {name: _norm_obstacle(block, name) for name in ("norm1", "norm2")}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _RESNET_FORWARD(_Fusing(self), *args, **kwargs)

    def extra_repr(self) -> str:
        return "fused"


class GEGLU(activations.GEGLU):
    kernel = "geglu"

    @staticmethod
    def obstacles(block: Any) -> dict[str, str | None]:
        is_stock = "gelu" not in block.__dict__ and type(block).gelu is GEGLU.gelu
        return {"": None if is_stock else "its gelu has been replaced"}

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or GEGLU.obstacles(self)[""] is not None:
            return _GEGLU_FORWARD(self, hidden_states, *args, **kwargs)
        return geglu(self.proj(hidden_states))

    def extra_repr(self) -> str:
        return "fused"


FUSED: dict[type[nn.Module], type[nn.Module]] = {
    resnet.ResnetBlock2D: ResnetBlock2D,
    activations.GEGLU: GEGLU,
}
STOCK_FORWARDS: dict[type[nn.Module], Any] = {
    resnet.ResnetBlock2D: _RESNET_FORWARD,
    activations.GEGLU: _GEGLU_FORWARD,
}


def _norm_obstacle(block: Any, name: str) -> str | None:
    """Why the block's norm `name` cannot be fused with its activation just now, if it cannot."""
    norm, activation = getattr(block, name), block.nonlinearity
    if type(norm) is not nn.GroupNorm:
        return f"it is a {type(norm).__name__}, not a GroupNorm"
    if type(activation) is not nn.SiLU:
        return f"the activation is {type(activation).__name__}, not SiLU"
    if name == "norm2" and block.time_embedding_norm == "scale_shift":
        return "a scale and shift come before the activation"
    if is_hooked(norm) or is_hooked(activation):
        return "it or the activation has hooks"
    return None


class _Unnormed:
    """A norm's input, on its way to the activation that will do both."""

    def __init__(self, x: torch.Tensor, norm: nn.GroupNorm) -> None:
        self.x = x
        self.norm = norm


class _Fusing:
    """Stands in for the block in diffusers' own `forward`, so that no copy of it here can go stale."""

    def __init__(self, block: Any) -> None:
        self.block = block

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)

    def norm1(self, x: torch.Tensor) -> Any:
        return self._norm("norm1", x)

    def norm2(self, x: torch.Tensor) -> Any:
        return self._norm("norm2", x)

    def nonlinearity(self, value: Any) -> Any:
        if not isinstance(value, _Unnormed):
            return self.block.nonlinearity(value)
        norm = value.norm
        return group_norm_silu(value.x, norm.num_groups, norm.weight, norm.bias, norm.eps)

    def _norm(self, name: str, x: torch.Tensor) -> Any:
        norm = getattr(self.block, name)
        if _norm_obstacle(self.block, name) is not None:
            return norm(x)
        # Autocast allows more mixes of dtypes than the kernel takes.
        if norm.weight is not None and norm.weight.dtype not in (x.dtype, torch.float32):
            return norm(x)
        return _Unnormed(x, norm)

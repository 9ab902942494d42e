"""The classes that fused blocks had in the first release, which its pickles of whole models name."""

from typing import Any

from diffusers.models import activations, resnet

from globalmode_kernels.fusion.models import fuse


def _load_as_fused_stock_block(block: Any, state: dict[str, Any]) -> None:
    block.__class__ = type(block).__base__
    block.__setstate__(state)
    fuse(block)


class ResnetBlock2D(resnet.ResnetBlock2D):
    __setstate__ = _load_as_fused_stock_block


class GEGLU(activations.GEGLU):
    __setstate__ = _load_as_fused_stock_block

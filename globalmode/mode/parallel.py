"""`gm.data_parallel`, and doing the same unasked for stock models under `sbp.auto`."""

import copy
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from globalmode.mode.block import current_global_mode
from globalmode.mode.rows import Runner

M = TypeVar("M", bound=nn.Module)


def data_parallel(module: M) -> M:
    """Let `module` run on each rank's rows with no cost per op. Returns the module.

    You promise that it treats rows independently and keeps no state between calls. The first call with
    each input signature checks that, op by op, and compares the plain module's result on this rank's
    rows. That is a check, not a proof. If it fails, a warning says why and the module stays op by op.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"data_parallel() takes an nn.Module, not a {type(module).__name__}. "
            "For a pipeline, pass pipe.unet."
        )
    if not isinstance(vars(module).get("forward"), _Forward):
        vars(module)["forward"] = _Forward(module, module.forward)
    return module


class _Forward:
    """Stands in for one module's `forward`. A deep copy stays data-parallel; a pickle is plain."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.runner = module, Runner()
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self.runner(self.module, self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        return _Forward(copy.deepcopy(self.module, memo), copy.deepcopy(self.__wrapped__, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


# Every tensor that these take has its samples first, or is the same for all samples.
STOCK = {
    "diffusers.models.unets.unet_2d": ["UNet2DModel"],
    "diffusers.models.unets.unet_2d_condition": ["UNet2DConditionModel"],
    "diffusers.models.controlnets.controlnet": ["ControlNetModel"],
    "diffusers.models.transformers.dit_transformer_2d": ["DiTTransformer2DModel"],
    "diffusers.models.autoencoders.vae": ["Encoder", "Decoder"],
}
_STOCK_CODE = ("torch.", "diffusers.", "globalmode_kernels.")
_waiting = dict(STOCK)
_runners: WeakKeyDictionary[nn.Module, Runner] = WeakKeyDictionary()


def adopt_stock_classes() -> None:
    """Wrap the `forward` of stock classes that have been imported. Outside `sbp.auto` it does as before."""
    for name in [name for name in _waiting if name in sys.modules]:
        classes = [getattr(sys.modules[name], title, None) for title in _waiting[name]]
        if all(classes):
            del _waiting[name]
            for cls in classes:
                _adopt(cls)


def _adopt(cls: Any) -> None:
    original = cls.forward

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or type(self) is not cls or not _is_wanted(self):
            return original(self, *args, **kwargs)
        runner = _runners.get(self) or _runners.setdefault(self, _StockRunner(is_trusted=True))
        return runner(self, functools.partial(original, self), args, kwargs)

    cls.forward = forward


def _is_wanted(module: nn.Module) -> bool:
    block = current_global_mode()
    return (
        block.adopts_stock
        and os.environ.get("GLOBALMODE_DATA_PARALLEL") != "0"
        and "forward" not in vars(module)
        and not torch.is_grad_enabled()
    )


class _StockRunner(Runner):
    def obstacle(self, module: nn.Module) -> str | None:
        """Trust covers the library's own code only: not a custom layer, attention processor or patch."""
        for child in module.modules():
            parts = [child, *filter(None, [vars(child).get("processor")])]
            if "forward" in vars(child) or not all(
                type(part).__module__.startswith(_STOCK_CODE) for part in parts
            ):
                return "it has parts of the user's own"
        return super().obstacle(module)

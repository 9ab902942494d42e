"""Changing the stack of torch function modes elsewhere than at its top."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext


def sink(mode: TorchFunctionMode) -> None:
    """Move a mode under the others, each of which pops the top of the stack when it ends.

    Only the mode of `set_default_device` stays below it, as that one insists on the bottom.
    """
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    for other in sorted(stack, key=lambda other: (not _is_default_device(other), other is not mode)):
        torch.overrides._push_mode(other)


def _is_default_device(mode: TorchFunctionMode) -> bool:
    return isinstance(mode, DeviceContext) and hasattr(mode, "old_device")  # not so `with torch.device(...)`

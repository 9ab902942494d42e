"""Private APIs that `torch.compile` traces through. It skips the rest of this package."""

import torch


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`, as under offloading."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is active."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is active, other than through `torch.func`."""
    return torch.autograd.forward_ad._current_level >= 0 and not torch._C._are_functorch_transforms_active()

"""The two dense layouts of `[batch, channels, ...]` tensors."""

import torch


def is_channels_last(x: torch.Tensor) -> bool:
    return x.ndim in (4, 5) and not x.is_contiguous() and x.is_contiguous(memory_format=channels_last(x))


def channels_last(x: torch.Tensor) -> torch.memory_format:
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def laid_out_like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Channels-last if `x` is, and else contiguous."""
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last(x) else result.contiguous()


def per_channel(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))

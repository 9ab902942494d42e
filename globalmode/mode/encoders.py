"""Keeping `nn.TransformerEncoder`'s values at padded positions.

For inference, the encoder packs a padded batch into a nested tensor, which leaves zeros where the padding
was. It skips that whenever torch functions are intercepted, and then computes other values there.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn


@functools.cache
def keep_encoder_padding() -> None:
    original = nn.TransformerEncoder.forward

    @functools.wraps(original)
    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, *rest: Any, **named: Any
    ) -> Any:
        output = original(self, src, mask, src_key_padding_mask, *rest, **named)
        if mask is not None or src_key_padding_mask is None or not _would_have_packed(self, src):
            return output
        is_padding = src_key_padding_mask.bool()
        if getattr(self, "mask_check", True) and (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
            return output
        zeros = output.new_zeros(1, 1, output.shape[-1])
        return torch.where(is_padding[..., None], zeros if self.norm is None else self.norm(zeros), output)

    nn.TransformerEncoder.forward = forward  # type: ignore[method-assign]


def _would_have_packed(encoder: Any, src: Tensor) -> bool:
    if torch.compiler.is_compiling() or not torch.overrides.has_torch_function((src,)):
        return False
    first = encoder.layers[0]
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first.parameters()))
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and src.ndim == 3
        and not (first.training or src.is_nested or torch.is_autocast_enabled() or needs_grad)
    )

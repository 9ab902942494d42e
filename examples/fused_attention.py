"""A sequence-first attention block that splits its heads with one kernel instead of three copies.

globalmode run -n 2 examples/fused_attention.py
"""

import globalmode_kernels as gk
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import globalmode as gm
from globalmode import global_mode, sbp


class SelfAttention(nn.Module):
    """Takes and returns [seq, batch, hidden], as Megatron-style models do."""

    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.out = nn.Linear(hidden, hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)  # strided slices of one projection
        q, k, v = gk.fused_qkv_reshape(q, k, v, self.heads, head_major=True)
        attended = scaled_dot_product_attention(q, k, v)
        return self.out(attended.permute(2, 0, 1, 3).flatten(2))


def as_stock(block: SelfAttention) -> nn.MultiheadAttention:
    """PyTorch's own attention, with the block's weights."""
    stock = nn.MultiheadAttention(block.out.in_features, block.heads)
    stock.in_proj_weight, stock.in_proj_bias, stock.out_proj = block.qkv.weight, block.qkv.bias, block.out
    return stock


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    block = SelfAttention(hidden=256, heads=8).to(device)

    with global_mode(gm.placement(device), sbp.split(1)), gm.trace() as log:  # the batch is dimension 1
        x = torch.randn(64, 6, 256)
        y = block(x)
    print(f"{y.sbp[0]}, {y.to_local().shape[1]} of {y.shape[1]} rows here: {log}")

    x, y = gm.gather((x, y))
    expected, _ = as_stock(block)(x, x, x, need_weights=False)
    print(f"largest difference from nn.MultiheadAttention: {(y - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()

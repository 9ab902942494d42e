"""A hand-written `forward` under an explicit placement and sbp.

globalmode run -n 2 examples/explicit_forward.py
"""

import torch
from torch import nn

import globalmode as gm
from globalmode import global_mode, sbp


class NoisyLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(x.shape, device=x.device)  # a source op: global, and split like the block
        return self.linear(x + 0.1 * noise).tanh()


placement = gm.placement("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
layer, batch = NoisyLayer(4), torch.randn(5, 4)

with global_mode(placement, sbp.split(0)), torch.no_grad():
    y = layer.to(placement.type)(batch.to(placement.type))

print(y)
print(f"{y.sbp} on {y.placement}; this rank computed {len(y.to_local())} of {len(y)} rows")

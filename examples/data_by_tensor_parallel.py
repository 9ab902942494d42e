"""Training an MLP on a 2x2 placement: the batch is split along one axis, the hidden units along the other.

    globalmode run -n 4 examples/data_by_tensor_parallel.py

Each rank holds half of each weight matrix and half of the batch. The model and the loop are those of one
process; only the layouts are stated.
"""

import copy

import torch
from torch import nn

import globalmode as gm
from globalmode.sbp import broadcast, split


def train(model, inputs, targets, steps=5):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    grid = gm.placement(device, ranks=[[0, 1], [2, 3]])  # Axis 0: data. Axis 1: hidden units.

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8, bias=False)).to(device)
    inputs, targets = torch.randn(32, 64, device=device), torch.randn(32, 8, device=device)
    expected = train(copy.deepcopy(model), inputs, targets)

    # The first layer makes its own hidden units. The second consumes them, and gives a partial sum.
    gm.to_global(model[0], grid, (broadcast, split(0)))
    gm.to_global(model[2], grid, (broadcast, split(1)))
    inputs, targets = gm.to_global((inputs, targets), grid, (split(0), broadcast))
    with gm.trace() as log:
        losses = train(model, inputs, targets)

    for step, (loss, reference) in enumerate(zip(losses, expected)):
        print(f"step {step}: loss {loss:.6f}, in one process {reference:.6f}")
    print(f"each rank did {log.own_flops / log.flops:.0%} of the arithmetic and sent {log.bytes_sent} bytes")
    return model, log, losses, expected


if __name__ == "__main__":
    main()

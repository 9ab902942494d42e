"""Whether a rank's memory stays flat over 1,000 steps whose shapes keep changing.

globalmode run -n 2 -m benchmarks.steady
"""

import random

import torch

import globalmode as gm
from benchmarks.speed import largest, release_memory, resident_megabytes

torch.manual_seed(0)
sizes = random.Random(0)
model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
optimizer = torch.optim.AdamW(model.parameters())

readings = {}
with gm.global_mode():
    for step in range(1, 1001):
        x = torch.randn(sizes.randint(1, 24), sizes.randint(1, 96), 32)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model(x).mean().item()
        if step % 200 == 0:
            release_memory()
            readings[step] = largest(resident_megabytes())
print("resident memory:", ", ".join(f"{size:.0f} MB after {step} steps" for step, size in readings.items()))

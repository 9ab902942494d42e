"""What a leader sends for each step of inference, and whether memory stays flat while shapes keep changing.

python -m benchmarks.leader_steady
"""

import os
import random
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import globalmode as gm
from globalmode.engine import commands

STEPS = 10_000


@torch.no_grad()
def traffic(name, model, has_autocast):
    tokens = torch.randint(100, (8, 16))
    with torch.autocast("cpu", enabled=has_autocast):
        for _ in range(6):
            before = commands.digest()  # Under a leader, this counts the commands.
            with gm.trace() as log:
                model(tokens).logits[:, -1].argmax(-1).tolist()
    weights = sum(weight.nbytes for weight in model.parameters())
    per_follower = log.bytes_sent // (gm.world_size() - 1)
    print(
        f"{gm.world_size()} ranks, {name}: {commands.digest() - before} commands, and {per_follower:,} bytes "
        f"to each follower; the tokens are {tokens.nbytes:,} bytes and the weights {weights:,}",
        flush=True,
    )


def resident_megabytes():
    """Of the leader and of its followers."""
    children = (
        pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()
    )
    reports = (Path(f"/proc/{pid}/status").read_text() for pid in (os.getpid(), *children))
    return [int(re.search(r"RssAnon:\s+(\d+)", report)[1]) // 1024 for report in reports]


def memory():
    sizes, model = random.Random(0), torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, STEPS + 1):
        x = torch.randn(sizes.randint(1, 24), sizes.randint(1, 48), 32)
        if step % 2:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        else:
            with torch.no_grad():
                model(x).mean().item()
        if step % (STEPS // 5) == 0:
            print(
                "after {:,} steps: the leader has {} MB, its follower {} MB".format(
                    step, *resident_megabytes()
                )
            )


if __name__ == "__main__":
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama, base = (LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes)).eval() for _ in range(2))
    lora = get_peft_model(base, LoraConfig(init_lora_weights=False)).eval()
    for ranks in 2, 4, 8:
        with gm.start(ranks, device="cpu"):
            traffic("float32", llama, has_autocast=False)
            traffic("autocast", llama, has_autocast=True)
            traffic("LoRA under autocast", lora, has_autocast=True)
    with gm.start(2, device="cpu"):
        memory()

"""A one-device training script for `benchmarks.sharding`, which tells it through a folder when to step."""

import os
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BATCH, LENGTH, WORDS = 4, 128, 4096


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_attention_heads=12, use_cache=False, **sizes))


def turns():
    """One turn for each file that is named after its number."""
    print("ready", flush=True)
    for step in range(1000):
        while not {str(step), "stop"} & set(names := os.listdir(sys.argv[1])):
            time.sleep(0.005)
        if "stop" in names:
            return
        yield step


def train(model, rows=slice(None), mean=lambda loss: loss):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in turns():
        start = time.perf_counter()
        ids = torch.randint(WORDS, (BATCH, LENGTH))[rows]
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = mean(loss.detach()).item()
        print(time.perf_counter() - start, value, flush=True)


if __name__ == "__main__":
    train(llama().to("cpu"))

"""Ordinary one-device code for the benchmarks. Each job gives `function(items)` and all of its items.

As a script, `python -m benchmarks.jobs JOB PART PARTS` does that part of the items once for each line of its
input, and prints the seconds and the result.
"""

import json
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    ResNetConfig,
    ResNetForImageClassification,
)

import globalmode as gm
from examples import tiny_models
from examples.ddpm import pretrained


def generators(seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def ddpm():
    pipe = pretrained()
    pipe.set_progress_bar_config(disable=True)

    def job(seeds):
        return torch.from_numpy(
            pipe(len(seeds), generators(seeds), num_inference_steps=3, output_type="np").images
        )

    return job, list(range(8))


def sentences(count):
    things = ["harbour", "orchard", "library", "glacier", "market", "station", "garden", "bridge"]
    return [
        f"On day {i + 10} we walked from the {things[i % 8]} to the old {things[i // 8 % 8]}"
        for i in range(count)
    ]


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    @torch.no_grad()
    def job(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return F.normalize((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))

    return job, sentences(256)


def generate():
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name)

    def job(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return model.generate(**batch, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)[:, -20:]

    return job, sentences(64)


def narrow_flux(rows):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = FluxTransformer2DModel(in_channels=4, num_attention_heads=2, axes_dims_rope=(4, 4, 8), **sizes)
    inputs = {
        "hidden_states": torch.randn(rows, 16, 4),
        "encoder_hidden_states": torch.randn(rows, 8, 32),
        "pooled_projections": torch.randn(rows, 32),
        "timestep": torch.rand(rows),
    }
    return model.eval(), inputs, {"img_ids": torch.randn(16, 3), "txt_ids": torch.randn(8, 3)}


def flux():
    model, inputs, ids = narrow_flux(2)

    @torch.no_grad()
    def job(rows):
        given = {name: value[rows] for name, value in inputs.items()}
        for _ in range(10):
            given["hidden_states"] = given["hidden_states"] - 0.1 * model(**given, **ids).sample
        return given["hidden_states"]

    return job, [0, 1]


def resnet(count):
    """The result is each image's loss. The rate is so low that it hardly matters who sums gradients."""
    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()  # eval() freezes BatchNorm
    images, labels = torch.randn(count, 3, 224, 224), torch.randint(1000, (count,))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-20)

    def job(rows):
        optimizer.zero_grad()
        losses = F.cross_entropy(model(images[rows]).logits, labels[rows], reduction="none")
        losses.mean().backward()
        optimizer.step()
        return losses.detach()

    return job, list(range(count))


def prompts(is_even):
    """One picture for each item. Uneven ones take 1 to 4 steps, in a list that is sorted by that."""
    pipe = tiny_models.stable_diffusion((64, 128), latent_size=32)
    pipe.set_progress_bar_config(disable=True)

    def draw(item):
        seed, prompt, steps = item
        output = pipe(prompt, generator=generators([seed]), num_inference_steps=steps, output_type="np")
        return torch.from_numpy(output.images)

    items = [(i, text, 2 if is_even else 1 + i // 4) for i, text in enumerate(sentences(16))]
    return draw, items


def one_by_one(is_even):
    draw, items = prompts(is_even)
    if gm.world_size() == 1:
        return lambda own: torch.cat([draw(item) for item in own]), items
    return lambda own: torch.cat(gm.map(draw, own, progress=False)), items


JOBS = {"ddpm": ddpm, "minilm": minilm, "flux": flux, "generate": generate}
JOBS |= {f"resnet{count}": partial(resnet, count) for count in (8, 32)}
JOBS |= {"map": partial(one_by_one, is_even=True), "uneven": partial(one_by_one, is_even=False)}

if __name__ == "__main__":
    (function, items), (part, parts) = JOBS[sys.argv[1]](), map(int, sys.argv[2:])
    own = items[part * len(items) // parts : (part + 1) * len(items) // parts]
    for _ in sys.stdin:
        start = time.perf_counter()
        result = function(own).numpy()
        print(
            json.dumps([time.perf_counter() - start, result.reshape(len(own), -1)[:, :64].tolist()]),
            flush=True,
        )

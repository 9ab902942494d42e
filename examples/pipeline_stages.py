"""A stock Stable Diffusion pipeline, with each of its three models on ranks of its own.

    globalmode run -n 4 examples/pipeline_stages.py

The first rank holds the text encoder, the last holds the VAE, and those between share the UNet's batch.
Each model takes its inputs from wherever they are, so the pipeline is called as it always is. The models are
small and random, so nothing is downloaded.
"""

import torch
from tiny_models import stable_diffusion

import globalmode as gm

PROMPTS = ["a red fox", "a lighthouse at dusk", "two owls"]


def generate(pipe):
    generator = torch.Generator().manual_seed(0)
    return pipe(PROMPTS, generator=generator, num_inference_steps=2, output_type="np").images


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipe = stable_diffusion().to(device)
    pipe.set_progress_bar_config(disable=True)
    expected = generate(pipe)

    ranks = list(range(gm.world_size()))
    gm.to_global(pipe.text_encoder, gm.placement(device, ranks[:1]))
    gm.to_global(pipe.unet, gm.placement(device, ranks[1:-1] or ranks))
    gm.to_global(pipe.vae, gm.placement(device, ranks[-1:]))
    with gm.global_mode(), gm.trace() as log:
        images = generate(pipe)

    difference = abs(images - expected).max()
    print(log)
    print(f"images {list(images.shape)}, within {difference:.1e} of one process")
    return pipe, log, difference


if __name__ == "__main__":
    main()

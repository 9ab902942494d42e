"""The three models of Stable Diffusion, each on ranks of its own.

    globalmode run -n 4 examples/pipeline_stages.py

The first rank holds the text encoder, the last holds the VAE, and those between share the UNet's batch.
Every rank runs the whole program. Outside a stage's placement it has that stage's shapes but none of its
weights or arithmetic. The models are small and random, so nothing is downloaded.
"""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

import globalmode as gm
from globalmode import sbp


def build():
    text_config = CLIPTextConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=2,
    )
    unet = UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    vae = AutoencoderKL(block_out_channels=(32,), latent_channels=4)
    return CLIPTextModel(text_config).eval(), unet.eval(), vae.eval()


@torch.no_grad()
def generate(models, tokens, latents, to_stage, steps=3):
    """`to_stage(index, tensor)` hands a tensor to a stage; in one process it need do nothing."""
    text_encoder, unet, vae = models
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(steps)

    text = text_encoder(to_stage(0, tokens)).last_hidden_state
    text, latents = to_stage(1, text), to_stage(1, latents)
    for timestep in scheduler.timesteps:
        noise = unet(latents, timestep, text).sample
        latents = scheduler.step(noise, timestep, latents).prev_sample
    return vae.decode(to_stage(2, latents)).sample


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = list(range(gm.world_size()))
    stages = [gm.placement(device, part) for part in (ranks[:1], ranks[1:-1] or ranks, ranks[-1:])]

    torch.manual_seed(0)
    models = [model.to(device) for model in build()]
    tokens, latents = torch.randint(3, 100, (3, 8), device=device), torch.randn(3, 4, 8, 8, device=device)
    expected = generate(models, tokens, latents, lambda _, tensor: tensor)

    for model, stage in zip(models, stages):
        gm.to_global(model, stage, sbp.broadcast)
    with gm.trace() as log:
        images = generate(models, tokens, latents, lambda i, x: gm.to_global(x, stages[i], sbp.split(0)))

    difference = (gm.gather(images) - expected).abs().max().item()
    print(log)
    print(f"images {list(images.shape)} on {images.placement}, within {difference:.1e} of one process")
    return models, log, difference


if __name__ == "__main__":
    main()

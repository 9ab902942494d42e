"""A small Stable Diffusion with random weights, from diffusers' real classes."""

import torch


def tiny_unet(**options):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
        **options,
    ).eval()


def tiny_pipeline():
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline

    unet = tiny_unet()
    vae = AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    ).eval()
    for module in (*unet.modules(), *vae.modules()):
        if isinstance(module, torch.nn.GroupNorm):  # At their initial 1 and 0, these would hide a mix-up.
            torch.nn.init.normal_(module.weight, 1, 0.2)
            torch.nn.init.normal_(module.bias, 0, 0.2)
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    pipe = StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def images_of(pipe, prompts):
    embeddings = torch.randn(2, prompts, 5, 16, generator=torch.Generator().manual_seed(1))
    return pipe(
        prompt_embeds=embeddings[0].to(pipe.device),
        negative_prompt_embeds=embeddings[1].to(pipe.device),
        num_inference_steps=2,
        generator=torch.Generator().manual_seed(2),
        output_type="np",
    ).images

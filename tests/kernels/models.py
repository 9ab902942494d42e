"""Small diffusion models with random weights, from diffusers' real classes."""

import torch

# The kernels that one call of each model below runs, once it is fused.
KERNELS_OF = {
    "unet": {"group_norm_silu": 17, "biased_residual": 12, "geglu": 4},
    "vae": {"group_norm_silu": 13, "biased_residual": 6},
    "sd3": {"modulated_layer_norm": 8, "gated_residual": 6, "prepare_qkv": 2},
    "sd35": {"modulated_layer_norm": 7, "gated_residual": 7, "prepare_qkv": 3},
    "flux": {"modulated_layer_norm": 7, "gated_residual": 6, "prepare_qkv": 3, "cat_gelu": 2},
    "wan": {"modulated_layer_norm": 7, "gated_residual": 4, "prepare_qkv": 4},
}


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


def _randomized(model):
    """At their initial 1 and 0, the norms' weights and biases would hide a mix-up."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, float(name.endswith("weight")), 0.2)
    return model.eval()


def unet(batch):
    return _randomized(tiny_unet()), (
        torch.randn(batch, 4, 8, 8),
        torch.rand(batch) * 999,
        torch.randn(batch, 5, 16),
    )


def vae(batch):
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (8, 16), layers_per_block=1, norm_num_groups=4)
    return _randomized(model), (torch.randn(batch, 4, 4, 4),)


def sd3(batch, **options):
    from diffusers import SD3Transformer2DModel

    sizes = {"joint_attention_dim": 12, "caption_projection_dim": 16, "pooled_projection_dim": 6}
    model = SD3Transformer2DModel(8, 2, 4, 2, 8, 2, **sizes, out_channels=4, pos_embed_max_size=8, **options)
    shapes = (batch, 4, 8, 8), (batch, 5, 12), (batch, 6), (batch,)
    return _randomized(model), tuple(map(torch.randn, shapes))


def sd35(batch):
    return sd3(batch, qk_norm="rms_norm", dual_attention_layers=(0,))


def flux(batch):
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    model = FluxTransformer2DModel(1, 4, 4, 1, 2, joint_attention_dim=12, pooled_projection_dim=6, **sizes)
    shapes = (batch, 10, 4), (batch, 4, 12), (batch, 6), (batch,), (10, 3), (4, 3)
    return _randomized(model), tuple(map(torch.randn, shapes))


def wan(batch):
    from diffusers import WanTransformer3DModel

    sizes = {"text_dim": 12, "freq_dim": 8, "ffn_dim": 32, "num_layers": 2, "rope_max_seq_len": 8}
    model = WanTransformer3DModel((1, 2, 2), 2, 24, 4, 4, **sizes)
    return _randomized(model), tuple(map(torch.randn, [(batch, 4, 2, 4, 6), (batch,), (batch, 5, 12)]))


def built(make, batch=2, dtype=torch.float32, device="cpu"):
    """One of the models above, and its inputs."""
    torch.manual_seed(0)
    model, args = make(batch)
    return torch.nn.Module.to(model, device, dtype), tuple(arg.to(device, dtype) for arg in args)


def output(model, args, **keywords):
    result = model(*args, **keywords)
    return result if isinstance(result, torch.Tensor) else result[0]

"""Small configurations of real models and pipelines, each as a function of no arguments, for one sample."""

import torch

MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def _seeded(pipe, **options):
    pipe.set_progress_bar_config(disable=True)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()

    def call():
        return pipe(generator=torch.Generator().manual_seed(1), output_type="pt", **options)[0]

    call.pipe = pipe
    return call


def _vae(latent_channels=4, **options):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return AutoencoderKL(
        block_out_channels=(8, 16), norm_num_groups=4, latent_channels=latent_channels, **blocks, **options
    )


def _absent(*names):
    return dict.fromkeys(names)


def _prompts(length, width, pooled=0):
    found = {
        "prompt_embeds": torch.randn(1, length, width),
        "negative_prompt_embeds": torch.randn(1, length, width),
    }
    if pooled:
        found |= {f"{sign}pooled_prompt_embeds": torch.randn(1, pooled) for sign in ("", "negative_")}
    return found


@model
def stable_diffusion():
    from examples import tiny_models

    return _seeded(tiny_models.stable_diffusion(latent_size=16), prompt="a red fox", num_inference_steps=2)


@model
def sdxl_with_controlnet():
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 2),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
        cross_attention_dim=16,
    )
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8))
    for weight in controlnet.parameters():  # Its last layers start as zeros.
        weight.data += 0.02 * torch.randn_like(weight)
    pipe = diffusers.StableDiffusionXLControlNetPipeline(
        vae=_vae(),
        unet=unet,
        controlnet=controlnet,
        scheduler=diffusers.EulerDiscreteScheduler(),
        **_absent("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    )
    return _seeded(pipe, image=torch.rand(1, 3, 32, 32), num_inference_steps=2, **_prompts(9, 16, 8))


_LATENT_VAE = {"shift_factor": 0.1, "use_quant_conv": False, "use_post_quant_conv": False}


@model
def sd3():
    import diffusers

    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=4,
        joint_attention_dim=16,
        caption_projection_dim=32,
        pooled_projection_dim=8,
    )
    absent = [f"{kind}{number}" for kind in ("text_encoder", "tokenizer") for number in ("", "_2", "_3")]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.StableDiffusion3Pipeline(transformer, scheduler, _vae(**_LATENT_VAE), **_absent(*absent))
    return _seeded(pipe, num_inference_steps=2, **_prompts(13, 16, 8))


@model
def flux():
    import diffusers

    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=6,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    absent = _absent("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, _vae(**_LATENT_VAE), transformer=transformer, **absent)
    prompt = {"prompt_embeds": torch.randn(1, 13, 16), "pooled_prompt_embeds": torch.randn(1, 8)}
    return _seeded(pipe, height=44, width=36, num_inference_steps=2, **prompt)


@model
def wan():
    import diffusers

    vae = diffusers.AutoencoderKLWan(3, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=16,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = diffusers.WanPipeline(
        vae=vae, scheduler=scheduler, transformer=transformer, **_absent("tokenizer", "text_encoder")
    )
    return _seeded(pipe, height=64, width=32, num_frames=5, num_inference_steps=2, **_prompts(8, 16))


@model
def cogvideox():
    import diffusers

    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(8, 8, 8, 8), latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=8,
        in_channels=4,
        out_channels=4,
        time_embed_dim=4,
        text_embed_dim=16,
        num_layers=1,
        sample_width=4,
        sample_height=8,
        sample_frames=5,
        max_text_seq_length=8,
    )
    pipe = diffusers.CogVideoXPipeline(None, None, vae, transformer, diffusers.CogVideoXDDIMScheduler())
    return _seeded(pipe, height=64, width=32, num_frames=5, num_inference_steps=2, **_prompts(8, 16))


_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def _called(net, *inputs):
    def call():
        return net(*inputs)[0]

    call.net = net.eval()
    return call


@model
def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=32, patch_size=4, **_ENCODER)
    return _called(ViTForImageClassification(config), torch.randn(1, 3, 32, 32))


@model
def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 32], depths=[1, 1, 1])
    return _called(ResNetForImageClassification(config), torch.randn(1, 3, 112, 40))


@model
def whisper_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 6, "encoder_ffn_dim": 48}
    config = WhisperConfig(num_mel_bins=8, max_source_positions=50, **sizes)
    return _called(WhisperEncoder(config), torch.randn(1, 8, 100))


@model
def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=64, num_key_value_heads=2, **_ENCODER)
    return _called(LlamaForCausalLM(config), torch.randint(64, (1, 90)))

"""Small configurations of real architectures, each with a batch of three."""

import diffusers
import torch
import transformers
from torch import randn

BATCH = 3
MODELS = {}


def model(build):
    """`build()` gives a module and its keyword inputs, in which tensors lead with the batch."""
    MODELS[build.__name__] = build
    return build


def tokens(length=7):
    """Token ids, and a mask that pads the samples to different lengths."""
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3], [length - 1]])).long()
    return {"input_ids": torch.randint(3, 50, (BATCH, length)), "attention_mask": mask}


def timesteps():
    return torch.tensor([10, 500, 900])


UNET = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "cross_attention_dim": 16,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
}
UP = {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**ENCODER, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
VISION = {**ENCODER, "image_size": 16, "patch_size": 4}


def latents():
    return {
        "sample": randn(BATCH, 4, 8, 8),
        "timestep": timesteps(),
        "encoder_hidden_states": randn(BATCH, 5, 16),
    }


def pixels(size=16):
    return {"pixel_values": randn(BATCH, 3, size, size)}


@model
def stable_diffusion():
    return diffusers.UNet2DConditionModel(**UNET, **UP), latents()


@model
def sdxl():
    unet = diffusers.UNet2DConditionModel(
        **UNET,
        **UP,
        use_linear_projection=True,
        transformer_layers_per_block=(1, 2),
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=40,
    )
    added = {"text_embeds": randn(BATCH, 16), "time_ids": randn(BATCH, 6)}
    return unet, {**latents(), "added_cond_kwargs": added}


@model
def controlnet():
    net = diffusers.ControlNetModel(**UNET, conditioning_embedding_out_channels=(8, 16))
    for parameter in net.parameters():  # Its last layers start at zero, which would hide any error.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return net, {**latents(), "controlnet_cond": randn(BATCH, 3, 16, 16)}


@model
def ddpm():
    unet = diffusers.UNet2DModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return unet, {"sample": randn(BATCH, 3, 8, 8), "timestep": timesteps()}


@model
def vae():
    net = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return net, {"sample": randn(BATCH, 3, 16, 16), "sample_posterior": True}


@model
def video_unet():
    unet = diffusers.UNet3DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
        up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
        cross_attention_dim=16,
        attention_head_dim=4,
        norm_num_groups=4,
    )
    return unet, {**latents(), "sample": randn(BATCH, 4, 2, 8, 8)}


@model
def dit():
    net = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
    labels = torch.tensor([1, 7, 3])
    return net, {"hidden_states": randn(BATCH, 4, 8, 8), "timestep": timesteps(), "class_labels": labels}


@model
def flux():
    net = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    return net, {
        "hidden_states": randn(BATCH, 16, 4),
        "encoder_hidden_states": randn(BATCH, 5, 16),
        "pooled_projections": randn(BATCH, 8),
        "timestep": timesteps() / 1000,
        "img_ids": randn(16, 3),
        "txt_ids": randn(5, 3),
    }


@model
def sd3():
    net = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=16,
        pooled_projection_dim=8,
        pos_embed_max_size=8,
    )
    return net, {
        "hidden_states": randn(BATCH, 4, 8, 8),
        "encoder_hidden_states": randn(BATCH, 5, 16),
        "pooled_projections": randn(BATCH, 8),
        "timestep": timesteps(),
    }


@model
def clip():
    config = transformers.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=16)
    return transformers.CLIPModel(config), {**tokens(), **pixels(), "return_loss": True}


@model
def bert():
    inputs = tokens()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)), {**inputs, "labels": labels}


def causal(net):
    inputs = tokens()
    return net, {**inputs, "labels": inputs["input_ids"].clone()}


@model
def gpt2():
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2
    )
    return causal(transformers.GPT2LMHeadModel(config))


@model
def llama():
    return causal(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, num_key_value_heads=2)))


@model
def llama_classifier():
    net = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**TEXT, num_labels=4))
    return net, {**tokens(), "labels": torch.tensor([0, 3, 1])}


@model
def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    labels = torch.randint(3, 50, (BATCH, 5))
    return transformers.T5ForConditionalGeneration(config), {**tokens(), "labels": labels}


@model
def whisper():
    config = transformers.WhisperConfig(
        vocab_size=64,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        decoder_start_token_id=1,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        **{
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
        },
    )
    inputs = {"input_features": randn(BATCH, 8, 20), "labels": torch.randint(3, 50, (BATCH, 5))}
    return transformers.WhisperForConditionalGeneration(config), inputs


@model
def wav2vec2():
    config = transformers.Wav2Vec2Config(
        **ENCODER,
        conv_dim=(16, 16),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        layerdrop=0.0,
    )
    mask = (torch.arange(128) < torch.tensor([[128], [80], [100]])).long()
    return transformers.Wav2Vec2Model(config), {"input_values": randn(BATCH, 128), "attention_mask": mask}


def classifier(net, size=16):
    return net, {**pixels(size), "labels": torch.tensor([0, 1, 1])}


@model
def vit():
    return classifier(transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)))


@model
def swin():
    config = transformers.SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=2
    )
    return classifier(transformers.SwinForImageClassification(config))


@model
def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return classifier(transformers.ResNetForImageClassification(config), 32)


@model
def convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return classifier(transformers.ConvNextForImageClassification(config))


@model
def mamba():
    config = transformers.MambaConfig(vocab_size=64, hidden_size=16, state_size=4, num_hidden_layers=2)
    return causal(transformers.MambaForCausalLM(config))


@model
def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)
    return causal(transformers.MixtralForCausalLM(config))

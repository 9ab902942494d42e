"""Stock diffusers pipelines and transformers' generate, unchanged, against one process."""

import functools
import gc

import numpy as np
import pytest
import torch

import globalmode as gm
from globalmode import global_mode, sbp
from tests.core.support import is_plain, own_rows, same, spread
from tests.harness import on_ranks

PROMPTS = ["a red fox", "a lighthouse at dusk", "ramen", "two owls"]
SEEDINGS = {
    "generator": lambda count: torch.Generator().manual_seed(1),
    "generators": lambda count: [torch.Generator().manual_seed(seed) for seed in range(count)],
    "manual_seed": lambda count: torch.manual_seed(1) and None,
}


@functools.cache
def pipeline(kind):
    from examples import tiny_models

    pipe = tiny_models.stable_diffusion() if kind == "sd" else tiny_models.ddim(8)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sample(kind, count, seeding="generator", prompts=None, **options):
    pipe = pipeline(kind)
    what = (prompts or PROMPTS[:count]) if kind == "sd" else count
    generator = SEEDINGS[seeding](count)
    return pipe(what, generator=generator, num_inference_steps=2, output_type="np", **options).images


expected_images = functools.cache(sample)


class Watch:
    """The rows that a UNet's last layer gets on this rank, and what happens inside the UNet."""

    def __init__(self, unet):
        self.unet, self.rows, self.logs = unet, [], []

    def __enter__(self):
        forward = self.unet.forward

        def traced(*args, **kwargs):
            with gm.trace() as log:
                self.logs.append(log)
                return forward(*args, **kwargs)

        self.unet.forward = traced
        self.hook = self.unet.conv_out.register_forward_pre_hook(lambda _, args: self.count(args[0]))
        return self

    def count(self, x):
        self.rows.append(len(x if is_plain(x) else x.to_local()))

    def __exit__(self, *exception):
        del self.unet.forward
        self.hook.remove()


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("kind", ["sd", "ddim"])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_images_are_those_of_one_process_and_the_unet_is_split(kind, count):
    rows = count * (2 if kind == "sd" else 1)
    for seeding in SEEDINGS:
        expected = expected_images(kind, count, seeding)
        with Watch(pipeline(kind).unet) as watch, global_mode(), gm.trace() as log:
            images = sample(kind, count, seeding)
        assert np.abs(images - expected).max() < 1e-4
        assert watch.rows == [own_rows(rows) if rows > 1 else 1] * 2
        assert not log.fallbacks and not any(inside.collectives for inside in watch.logs)


@on_ranks(2, 3)
@pytest.mark.parametrize("kind", ["sd", "ddim"])
@pytest.mark.parametrize("count", [1, 3])
def test_an_explicit_split_gives_the_same_images(kind, count):
    expected = expected_images(kind, count, "generator")
    with Watch(pipeline(kind).unet) as watch, global_mode(gm.placement("cpu"), sbp.split(0)):
        images = sample(kind, count)
    assert np.abs(images - expected).max() < 1e-4
    assert watch.rows == [own_rows(count * (2 if kind == "sd" else 1))] * 2


@on_ranks(2, 3)
def test_split_latents_under_broadcast_give_the_same_images():
    latents = torch.randn(3, 4, 8, 8)
    expected = sample("sd", 3, latents=latents)
    with Watch(pipeline("sd").unet) as watch, global_mode(gm.placement("cpu"), sbp.broadcast):
        images = sample("sd", 3, latents=spread(latents))
    assert np.abs(images - expected).max() < 1e-4 and watch.rows == [own_rows(6)] * 2


@on_ranks(2)
def test_one_prompt_four_times_gives_four_images():
    expected = sample("sd", 4, prompts=["a fox"] * 4)
    with global_mode():
        images = sample("sd", 4, prompts=["a fox"] * 4)
    assert np.abs(images - expected).max() < 1e-4
    assert min(np.abs(images[i] - images[j]).max() for i in range(4) for j in range(i)) > 0.05


@on_ranks(2)
@pytest.mark.parametrize(
    "name", ["PNDM", "EulerAncestralDiscrete", "DPMSolverMultistep", "UniPCMultistep", "DDPM"]
)
def test_schedulers_keep_the_latents_split(name):
    import diffusers

    pipe = pipeline("sd")
    original = pipe.scheduler
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(original.config, skip_prk_steps=True)
    try:
        options = {"num_inference_steps": 4, "output_type": "latent"}
        expected = pipe(PROMPTS[:3], generator=torch.Generator().manual_seed(0), **options).images
        with global_mode(), gm.trace() as log:
            latents = pipe(PROMPTS[:3], generator=torch.Generator().manual_seed(0), **options).images
    finally:
        pipe.scheduler = original
    assert not log.fallbacks and len(latents.to_local()) == own_rows(3)
    same(latents, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def stock_calls():
    import diffusers

    unet, vae = pipeline("sd").unet, pipeline("sd").vae
    latents, text, steps = torch.randn(3, 4, 8, 8), torch.randn(3, 7, 32), torch.tensor([5, 50, 500])
    control = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 8)).eval()
    for weight in control.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    dit = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=8).eval()
    return {
        "UNet2DModel": (pipeline("ddim").unet, (torch.randn(3, 3, 8, 8), 5)),
        "UNet2DConditionModel": (unet, (latents, steps, text)),
        "ControlNetModel": (control, (latents, steps[0], text, torch.randn(3, 3, 16, 16))),
        "DiTTransformer2DModel": (dit, (latents, steps, steps)),
        "Encoder": (vae.encoder, (torch.randn(3, 3, 16, 16),)),
        "Decoder": (vae.decoder, (latents,)),
    }


@on_ranks(2)
def test_diffusers_models_are_replayed_unasked_and_give_the_same():
    gc.collect()  # A fused model that is collected later would put back the code that a guard has seen.
    for name, (module, args) in stock_calls().items():
        with torch.no_grad():
            expected = module(*args)
            with global_mode(), gm.trace() as log:
                results = [module(*args) for _ in range(4)]
        assert log.replays == [name] and log.own_flops < 0.7 * log.flops, log.refusals
        same(results[-1], expected, atol=1e-4, rtol=1e-4)


@functools.cache
def gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, model


@on_ranks(2, timeout=400)
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 20, "top_p": 0.9}, {"num_beams": 2}])
def test_generate_gives_the_tokens_of_one_process(options):
    with global_mode():  # loading works inside a block
        tokenizer, model = gpt2()
    batch = tokenizer(
        ["Thank you very", "Monday, Tuesday,", "The capital of France is"], return_tensors="pt", padding=True
    )
    stops = tokenizer([".", ","]).input_ids

    def generate():
        torch.manual_seed(3)
        ends = {"eos_token_id": [stop[0] for stop in stops], "pad_token_id": tokenizer.pad_token_id}
        return model.generate(**batch, max_new_tokens=8, **ends, **options)

    expected = generate()
    with global_mode(), gm.trace() as log:
        tokens = generate()
    assert tokens.tolist() == expected.tolist()
    assert (
        len(set((expected[:, 5:] == tokenizer.pad_token_id).sum(1).tolist())) > 1
    )  # rows end at different steps
    assert log.split_fraction > 0.99
    assert "num_beams" in options or (not log.fallbacks and log.bytes_sent < 5000)


@on_ranks(2)
@pytest.mark.parametrize("layout", [sbp.broadcast, sbp.split(0)])
def test_save_pretrained_and_from_pretrained(tmp_path, layout):
    from transformers import GPT2Config, GPT2LMHeadModel

    from globalmode.comm import objects

    config = GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(20, (3, 4))
    expected = model(tokens).logits
    spread(model, layout).save_pretrained(tmp_path)
    objects.barrier()
    with global_mode(gm.placement("cpu"), layout):
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
        same(loaded(tokens.to("cpu")).logits, expected)
    assert all(map(is_plain, loaded.parameters()))

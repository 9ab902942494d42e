"""`fuse(pipe)` does guidance and the scheduler's step as one `guided_step`."""

import diffusers
import globalmode_kernels as gk
import pytest
import torch

import globalmode as gm
from tests.devices import on_devices
from tests.harness import on_ranks
from tests.kernels import models
from tests.kernels.test_split import pieces_seen
from tests.simulated_device import watch

DDIM, EULER = diffusers.DDIMScheduler, diffusers.EulerDiscreteScheduler
FLOW = diffusers.FlowMatchEulerDiscreteScheduler
STEPS = 3


@pytest.fixture(scope="module")
def pipe():
    pipe = models.tiny_pipeline()
    # A UNet that no kernel serves keeps these tests short.
    pipe.unet.forward = lambda x, t, encoder_hidden_states, **_: [
        x.sin() + encoder_hidden_states.mean((1, 2)).view(-1, 1, 1, 1)
    ]
    return pipe


def latents_of(pipe, **options):
    """The result, and what is left in the generator."""
    generator = torch.Generator().manual_seed(1)
    prompts = torch.randn(2, 2, 5, 16, generator=generator)
    embeddings = {"prompt_embeds": prompts[0], "negative_prompt_embeds": prompts[1]}
    result = pipe(
        **embeddings, num_inference_steps=STEPS, generator=generator, output_type="latent", **options
    )
    return result.images, torch.rand(1, generator=generator)


def nudge(pipe, step, timestep, tensors):
    pipe._guidance_scale += 1
    pipe.scheduler.alphas_cumprod.data.mul_(0.99)
    if hasattr(pipe.scheduler, "sigmas"):
        pipe.scheduler.sigmas.data.mul_(0.9)
    return {"latents": tensors["latents"] * 0.9}


@pytest.mark.parametrize(
    ("cls", "config", "options", "obstacle"),
    [
        (DDIM, {}, {"eta": 0.5}, None),
        (DDIM, {"prediction_type": "v_prediction"}, {"guidance_rescale": 0.7}, None),
        (DDIM, {}, {"callback_on_step_end": nudge}, None),
        (EULER, {}, {"guidance_scale": 1.0}, None),
        (EULER, {"use_karras_sigmas": True}, {"callback_on_step_end": nudge}, None),
        (DDIM, {"thresholding": True}, {}, "thresholding takes a quantile"),
        (diffusers.EulerAncestralDiscreteScheduler, {}, {}, "is not that of DDIM, Euler"),
    ],
)
def test_a_fused_pipeline_takes_the_schedulers_steps(emulator, pipe, cls, config, options, obstacle):
    pipe.scheduler = cls(**config)
    expected, pipe.scheduler = latents_of(pipe, **options), cls(**config)
    with gk.fuse(pipe) as report:
        torch.testing.assert_close(latents_of(pipe, **options), expected, atol=1e-4, rtol=1e-5)
    assert emulator.calls() == ({} if obstacle else {"guided_step": STEPS})
    assert obstacle in report.skipped["scheduler"] if obstacle else report.fused["scheduler"] == "guided_step"


def test_a_scheduler_may_be_swapped_or_patched_after_fusing(emulator, pipe):
    patched = EULER()
    patched.step = lambda *args, **keywords: [EULER.step(patched, *args, **keywords)[0] / 2]
    for scheduler, launches in (
        (diffusers.PNDMScheduler(skip_prk_steps=True), 0),
        (EULER(), STEPS),
        (patched, 0),
    ):
        pipe.scheduler = scheduler
        expected, pipe.scheduler = latents_of(pipe), DDIM()
        with gk.fuse(pipe):
            latents_of(pipe)
            emulator.calls()
            pipe.scheduler = scheduler
            torch.testing.assert_close(latents_of(pipe), expected, atol=1e-4, rtol=1e-5)
        assert emulator.calls()["guided_step"] == launches


def flow_pipeline(name, device="cpu"):
    model, _ = models.built(getattr(models, name), device=device)
    draw, options = lambda *shape: torch.randn(shape).to(device), {"output_type": "latent"}
    options |= {"prompt_embeds": draw(2, 4, 12), "negative_prompt_embeds": draw(2, 4, 12)}
    pooled = {"pooled_prompt_embeds": draw(2, 6), "negative_pooled_prompt_embeds": draw(2, 6)}
    if name == "sd3":
        pipe = diffusers.StableDiffusion3Pipeline(model, FLOW(shift=3.0), *[None] * 7)
        options |= pooled | {"latents": draw(2, 4, 8, 8)}
    elif name == "flux":
        pipe = diffusers.FluxPipeline(FLOW(), *[None] * 5, model)
        options |= pooled | {"latents": draw(2, 4, 4), "height": 32, "width": 32, "true_cfg_scale": 2.0}
    else:
        pipe = diffusers.WanPipeline(None, None, None, FLOW(), model)
        options |= {"latents": draw(2, 4, 2, 4, 4), "height": 32, "width": 32, "num_frames": 5}
    pipe.set_progress_bar_config(disable=True)
    return pipe, lambda **more: pipe(**options, num_inference_steps=STEPS, **more, return_dict=False)[0]


@pytest.mark.parametrize("name", ["sd3", "flux", "wan"])
def test_flow_matching_pipelines(emulator, name):
    pipe, sample = flow_pipeline(name)
    expected = sample()
    gk.fuse(pipe)
    torch.testing.assert_close(sample(), expected, atol=2e-5, rtol=1e-5)
    assert emulator.calls()["guided_step"] == STEPS


@on_ranks(2)
def test_fused_steps_on_a_split_batch():
    pipe, sample = flow_pipeline("sd3")
    expected = sample()
    with gk.fuse(pipe), gm.global_mode(), gm.trace() as log, pieces_seen("guided_step") as shapes:
        got = gm.gather(sample())
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-5)
    assert shapes == [(1, 4, 8, 8)] * STEPS and log.split_fraction > 0.9 and not log.fallbacks


@on_devices(1)
def test_noise_levels_on_a_device_are_read_again_when_they_change():
    pipe, sample = flow_pipeline("sd3", "sim")

    def changed_by(write):
        def callback(pipe, step, timestep, tensors):
            write(pipe.scheduler)
            return {}

        return sample(callback_on_step_end=callback).cpu()

    for write in (lambda s: s.sigmas.mul_(0.9), lambda s: setattr(s, "sigmas", s.sigmas * 0.9)):
        expected = changed_by(write)
        with gk.fuse(pipe):
            torch.testing.assert_close(changed_by(write), expected, atol=2e-5, rtol=1e-5)
    with watch() as stock:
        sample()
    gk.fuse(pipe)
    with watch() as fused:
        sample()
    assert len(fused.syncs) == len(stock.syncs) + 2  # at the first step and the last
    with pytest.raises(RuntimeError, match=r"written to through \.data"):
        changed_by(lambda s: s.sigmas.data.mul_(0.9))

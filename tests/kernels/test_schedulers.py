"""`guided_step` with `step_coefficients`, beside diffusers' schedulers."""

import globalmode_kernels as gk
import pytest
import torch
from diffusers import DDIMScheduler, EulerDiscreteScheduler, PNDMScheduler

STABLE_DIFFUSION = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize(
    ("cls", "options", "eta"),
    [
        (DDIMScheduler, {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}, 0),
        (DDIMScheduler, {"clip_sample_range": 0.8}, 0),
        (DDIMScheduler, {"timestep_spacing": "trailing"}, 0.7),
        (EulerDiscreteScheduler, {}, 0),
        (EulerDiscreteScheduler, {"use_karras_sigmas": True, "timestep_spacing": "leading"}, 0),
    ],
)
def test_every_step_matches_the_scheduler(emulator, cls, options, eta, prediction_type):
    scheduler = cls(prediction_type=prediction_type, **STABLE_DIFFUSION, **options)
    assert_steps_match(scheduler, eta)
    assert len(emulator.launches) == 7


def test_a_schedule_that_starts_from_pure_noise(emulator):
    options = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    assert_steps_match(DDIMScheduler(prediction_type="v_prediction", **options), 0)


def assert_steps_match(scheduler, eta):
    torch.manual_seed(0)
    scheduler.set_timesteps(7)
    table = gk.step_coefficients(scheduler, eta=eta)
    for timestep, coefficients in zip(scheduler.timesteps, table, strict=True):
        sample, uncond, cond, noise = torch.randn(4, 2, 4, 5, 5)
        scheduler.scale_model_input(sample, timestep)
        extra = {"eta": eta, "variance_noise": noise} if eta else {}
        expected = scheduler.step(uncond + 3 * (cond - uncond), timestep, sample, **extra).prev_sample
        got = gk.guided_step(sample, uncond, cond, 3.0, coefficients, noise if eta else None)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5 * expected.abs().max().item())


def test_what_one_pass_cannot_do_is_refused():
    def ready(scheduler):
        scheduler.set_timesteps(5)
        return scheduler

    class Custom(DDIMScheduler):
        def step(self): ...

    for scheduler in (PNDMScheduler(), Custom()):
        with pytest.raises(TypeError, match=f"not {type(scheduler).__name__}"):
            gk.step_coefficients(ready(scheduler))
    with pytest.raises(ValueError, match="set_timesteps"):
        gk.step_coefficients(DDIMScheduler())
    with pytest.raises(ValueError, match="thresholding"):
        gk.step_coefficients(ready(DDIMScheduler(thresholding=True)))
    with pytest.raises(ValueError, match="eta"):
        gk.step_coefficients(ready(EulerDiscreteScheduler()), eta=0.5)

"""The coefficients with which `guided_step` does what a diffusers scheduler does."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Column = NDArray[np.float64] | float


def step_coefficients(scheduler: Any, *, eta: float = 0.0) -> torch.Tensor:
    """A CPU tensor with one row of `guided_step`'s coefficients for each of `scheduler.timesteps`.

    `scheduler` is a `DDIMScheduler` or an `EulerDiscreteScheduler`, after `set_timesteps`. `eta` is DDIM's.
    """
    # By the owner of `step`, since a subclass that replaces it does something else.
    kind = getattr(getattr(type(scheduler), "step", None), "__qualname__", "").removesuffix(".step")
    if kind not in ("DDIMScheduler", "EulerDiscreteScheduler"):
        raise TypeError(
            f"step_coefficients() knows DDIMScheduler and EulerDiscreteScheduler, not "
            f"{type(scheduler).__name__}. Switch with DDIMScheduler.from_config(scheduler.config)."
        )
    if scheduler.num_inference_steps is None:
        raise ValueError(
            "step_coefficients() needs the timesteps. Call scheduler.set_timesteps(steps) first."
        )
    if eta and kind != "DDIMScheduler":
        raise ValueError(f"eta={eta} is for DDIMScheduler; {kind} adds no noise. Leave eta out.")
    # A schedule that ends in pure noise divides by zero in the columns of the other prediction types.
    with np.errstate(divide="ignore"):
        columns = _ddim(scheduler, eta) if kind == "DDIMScheduler" else _euler(scheduler)
    # Through NumPy, the table stays a plain CPU tensor inside any global mode.
    return torch.from_numpy(np.stack(np.broadcast_arrays(*columns), axis=1))


def _ddim(scheduler: Any, eta: float) -> tuple[Column, ...]:
    config = scheduler.config
    if config.thresholding:
        raise ValueError(
            "thresholding=True takes a quantile of each sample, which one pass cannot do. "
            "Use scheduler.step(), or thresholding=False."
        )
    timesteps = np.array(scheduler.timesteps.tolist())
    following = timesteps - config.num_train_timesteps // scheduler.num_inference_steps
    alphas = np.array(scheduler.alphas_cumprod.tolist())
    now = alphas[timesteps]
    then = np.where(following >= 0, alphas[following.clip(0)], float(scheduler.final_alpha_cumprod))
    signal, noise = np.sqrt(now), np.sqrt(1 - now)
    # The clean sample and the noise, each as (times the sample, times the prediction).
    choices: dict[str, tuple[tuple[Column, Column], tuple[Column, Column]]] = {
        "epsilon": ((1 / signal, -noise / signal), (0.0, 1.0)),
        "sample": ((0.0, 1.0), (1 / noise, -signal / noise)),
        "v_prediction": ((signal, -noise), (noise, signal)),
    }
    clean, epsilon = choices[_prediction_type(config)]
    deviation = eta * np.sqrt((1 - then) / (1 - now) * (1 - now / then))
    direction = np.sqrt((1 - then - deviation**2).clip(0))
    clip = config.clip_sample_range if config.clip_sample else np.inf
    return *clean, clip, np.sqrt(then), direction * epsilon[0], direction * epsilon[1], deviation


def _euler(scheduler: Any) -> tuple[Column, ...]:
    sigmas = np.array(scheduler.sigmas.tolist())
    now, kept = sigmas[:-1], sigmas[1:] / sigmas[:-1]
    choices: dict[str, tuple[Column, Column]] = {
        "epsilon": (1.0, -now),
        "sample": (0.0, 1.0),
        "v_prediction": (1 / (now**2 + 1), -now / np.sqrt(now**2 + 1)),
    }
    return *choices[_prediction_type(scheduler.config)], np.inf, 1 - kept, kept, 0.0, 0.0


def _prediction_type(config: Any) -> str:
    name: str = "sample" if config.prediction_type == "original_sample" else config.prediction_type
    if name not in ("epsilon", "sample", "v_prediction"):
        raise ValueError(f"prediction_type={name!r} is not 'epsilon', 'sample' or 'v_prediction'.")
    return name

"""The coefficients with which `guided_step` does what a diffusers scheduler does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from globalmode_kernels.ops.checks import check_number

Column = NDArray[np.float64] | float


def step_coefficients(scheduler: Any, *, eta: float = 0.0) -> torch.Tensor:
    """A CPU tensor with one row of `guided_step`'s coefficients for each of `scheduler.timesteps`.

    `scheduler` is a `DDIMScheduler`, `EulerDiscreteScheduler` or `FlowMatchEulerDiscreteScheduler`, after
    `set_timesteps`. `eta` is DDIM's.
    """
    # By the owner of `step`, since a subclass that replaces it does something else.
    kind = getattr(getattr(type(scheduler), "step", None), "__qualname__", "").removesuffix(".step")
    if kind not in ("DDIMScheduler", "EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"):
        raise TypeError(
            "step_coefficients() knows DDIMScheduler, EulerDiscreteScheduler and its flow-matching kin, not "
            f"{type(scheduler).__name__}. Switch with DDIMScheduler.from_config(scheduler.config)."
        )
    if scheduler.num_inference_steps is None:
        raise ValueError(
            "step_coefficients() needs the timesteps. Call scheduler.set_timesteps(steps) first."
        )
    check_number("step_coefficients", "eta", eta)
    if eta and kind != "DDIMScheduler":
        raise ValueError(f"eta={eta} is for DDIMScheduler; {kind} adds no noise. Leave eta out.")
    if kind == "DDIMScheduler":
        if scheduler.config.thresholding:
            raise ValueError(
                "thresholding=True takes a quantile of each sample, which one pass cannot do. "
                "Use scheduler.step(), or thresholding=False."
            )
        return table(ddim(scheduler, scheduler.timesteps.tolist(), scheduler.alphas_cumprod.tolist(), eta))
    if kind == "EulerDiscreteScheduler":
        return table(euler(scheduler, scheduler.sigmas.tolist()))
    if scheduler.config.stochastic_sampling:
        raise ValueError("stochastic_sampling=True is not offered. Use scheduler.step(), or set it to False.")
    return table(flow(scheduler.sigmas.tolist()))


def table(columns: Sequence[Column]) -> torch.Tensor:
    # Through NumPy, the table stays a plain CPU tensor inside any global mode.
    return torch.from_numpy(np.stack(np.broadcast_arrays(*columns), axis=1))


# A schedule that ends in pure noise divides by zero in the columns of the other prediction types.
@np.errstate(divide="ignore")
def ddim(scheduler: Any, steps: list[int], alphas_cumprod: list[float], eta: float) -> tuple[Column, ...]:
    config = scheduler.config
    timesteps = np.array(steps)
    following = timesteps - config.num_train_timesteps // scheduler.num_inference_steps
    alphas = np.array(alphas_cumprod)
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


def flow(levels: list[float]) -> tuple[Column, ...]:
    return 0.0, 0.0, np.inf, 0.0, 1.0, np.diff(levels), 0.0


@np.errstate(divide="ignore")
def euler(scheduler: Any, levels: list[float]) -> tuple[Column, ...]:
    sigmas = np.array(levels)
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

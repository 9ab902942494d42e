"""Classifier-free guidance and a scheduler's update, in one pass over the latents."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from globalmode import op
from globalmode._torch.traceable import is_transformed
from globalmode_kernels.ops.checks import (
    are_mixed_by_autocast,
    check_alike,
    check_host_scalar,
    check_host_vector,
    check_readable,
    widened,
)
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import BLOCK, Entry, Source, blocks_for, pack_width

SOURCE = Source("guided_step", packed=("guided_step",))
COEFFICIENTS = 7


def guided_step(
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor | float,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None = None,
) -> torch.Tensor:
    """The next sample, from the model's outputs without and with the prompt.

    `coefficients` is a row of `step_coefficients(scheduler)`: `(a, b, clip, c, d, e, f)` in

        prediction = uncond + guidance_scale * (cond - uncond)
        clean = clamp(a * sample + b * prediction, -clip, clip)
        result = c * clean + d * sample + e * prediction + f * noise

    It and `guidance_scale` are host inputs: on the CPU, they cost no copy and no wait for the device.
    Under autocast the other tensors may differ in dtype, and are promoted as in the formula.
    """
    tensors = (sample, uncond, cond) if noise is None else (sample, uncond, cond, noise)
    if are_mixed_by_autocast(*tensors):
        dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        sample, uncond, cond = sample.to(dtype), uncond.to(dtype), cond.to(dtype)
        noise = None if noise is None else noise.to(dtype)
    if noise is None and is_transformed():
        _check(sample, uncond, cond, guidance_scale, coefficients, noise)
        coefficients = coefficients * _ones_if_noiseless(coefficients.detach())
    result: torch.Tensor = KERNEL(sample, uncond, cond, guidance_scale, coefficients, noise)
    return result


def _check(
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor | float,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None,
) -> None:
    optional = {} if noise is None else {"noise": noise}
    check_alike("guided_step", may_mix=False, sample=sample, uncond=uncond, cond=cond, **optional)
    check_host_scalar("guided_step", "guidance_scale", guidance_scale)
    check_host_vector("guided_step", "coefficients", coefficients, COEFFICIENTS)
    check_readable("guided_step", "guidance_scale", guidance_scale, sample)
    check_readable("guided_step", "coefficients", coefficients, sample)


def reference(
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None,
) -> torch.Tensor:
    x, uncond, cond = widened(sample), widened(uncond), widened(cond)
    # CPU tensors without dimensions mix with tensors of any device in arithmetic, though not in `clamp`.
    a, b, clip, c, d, e, f = coefficients.to(x.dtype).unbind()
    prediction = uncond + (cond - uncond) * guidance_scale.to(x.dtype).reshape(())
    clean = (x * a + prediction * b).minimum(clip).maximum(-clip)
    result = clean * c + x * d + prediction * e
    if noise is not None:
        result = result + widened(noise) * f
    return result.to(sample.dtype).contiguous()


def _read_host(
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor | float,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None,
) -> tuple[float, ...]:
    row = coefficients.tolist()
    if noise is None:
        _check_noiseless(row)
    scale = guidance_scale if isinstance(guidance_scale, float) else guidance_scale.item()
    return tuple(map(float, (scale, *row)))


def _check_noiseless(row: list[float]) -> None:
    if scale := row[-1]:
        raise ValueError(
            f"guided_step() got coefficients that add {scale:.3g} times a noise, but no noise. "
            "Pass noise=torch.randn_like(sample), or use eta=0."
        )


@op(rule="_ -> _", name="globalmode_kernels::ones_if_noiseless")
def _ones_if_noiseless(coefficients: torch.Tensor) -> torch.Tensor:
    """That check as an op of its own, since under `torch.func` only an op can read values."""
    _check_noiseless(coefficients.tolist())
    return torch.ones_like(coefficients)


_ones_if_noiseless.register_fake(lambda coefficients: torch.empty_like(coefficients))


def _fake(sample: torch.Tensor, *others: Any) -> torch.Tensor:
    return sample.new_empty(sample.shape)


def _launch(
    plan: Plan,
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None,
) -> torch.Tensor:
    out = plan.empty(sample.shape)
    if count := out.numel():
        pointers = (*(None if x is None else plan.copied(x) for x in (sample, uncond, cond, noise)), out)
        width = pack_width(pointers)
        entry = Entry(SOURCE, "guided_step", out.dtype, width)
        plan.launch(entry, blocks_for(count, width), (BLOCK, 1), pointers, count)
    return out


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    scale = torch.tensor(2.5, dtype=torch.float32, device="cpu")
    coefficients = torch.tensor([1.25, -0.75, 1.0, 0.9, 0.1, 0.4, 0.2], dtype=torch.float32, device="cpu")
    yield draw(5003), draw(5003), draw(5003), scale, coefficients, draw(5003)
    yield *draw(3, 701), scale, coefficients * (torch.arange(COEFFICIENTS, device="cpu") < 6), None


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule="..., ..., ..., ... -> ...",
    samples=_samples,
    host_inputs=("guidance_scale", "coefficients"),
    read_host=_read_host,
)

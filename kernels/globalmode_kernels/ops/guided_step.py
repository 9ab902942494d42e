"""Classifier-free guidance and a scheduler's update, in one pass over the latents."""

from collections.abc import Iterator
from typing import Any

import torch

from globalmode_kernels.ops.checks import check_alike, check_host_scalar, check_host_vector, widened
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.program import BLOCK, Driver, Entry, Source, blocks_for, pack_width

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
    """
    _check(sample, uncond, cond, guidance_scale, coefficients, noise)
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
    check_alike("guided_step", sample=sample, uncond=uncond, cond=cond, **optional)
    check_host_scalar("guided_step", "guidance_scale", guidance_scale)
    check_host_vector("guided_step", "coefficients", coefficients, COEFFICIENTS)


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


def _precondition(
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None,
) -> None:
    if noise is None and (scale := coefficients.tolist()[-1]):
        raise ValueError(
            f"guided_step() got coefficients that add {scale:.3g} times a noise, but no noise. "
            "Pass noise=torch.randn_like(sample), or use eta=0."
        )


def _fake(sample: torch.Tensor, *others: Any) -> torch.Tensor:
    return sample.new_empty(sample.shape)


def _launch(
    driver: Driver,
    sample: torch.Tensor,
    uncond: torch.Tensor,
    cond: torch.Tensor,
    guidance_scale: torch.Tensor,
    coefficients: torch.Tensor,
    noise: torch.Tensor | None,
) -> torch.Tensor:
    out = _fake(sample)
    if count := out.numel():
        inputs = (sample.contiguous(), uncond.contiguous(), cond.contiguous())
        noise = None if noise is None else noise.contiguous()
        width = pack_width((*inputs, out) if noise is None else (*inputs, noise, out))
        values = map(float, (guidance_scale.item(), *coefficients.tolist()))
        entry = Entry(SOURCE, "guided_step", out.dtype, width)
        driver.launch(entry, blocks_for(count, width), (BLOCK, 1), (*inputs, noise, out, count, *values))
    return out


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    scale = torch.tensor(2.5, dtype=torch.float32, device="cpu")
    coefficients = torch.tensor([1.25, -0.75, 1.0, 0.9, 0.1, 0.4, 0.2], dtype=torch.float32, device="cpu")
    yield draw(5003), draw(5003), draw(5003), scale, coefficients, draw(5003)
    yield *draw(3, 701), scale, coefficients, None


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule="..., ..., ..., ... -> ...",
    samples=_samples,
    host_inputs=("guidance_scale", "coefficients"),
    precondition=_precondition,
)

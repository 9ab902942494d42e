"""A sampling loop in which guidance and the scheduler's update are one kernel, beside diffusers' own loop.

    globalmode run -n 2 examples/guided_sampling.py --scheduler euler

The UNet is a small random one, so nothing is downloaded.
"""

import argparse

import globalmode_kernels as gk
import torch
from diffusers import DDIMScheduler, EulerDiscreteScheduler, UNet2DConditionModel

from globalmode import global_mode

Scheduler = DDIMScheduler | EulerDiscreteScheduler


def sample_fused(
    unet: UNet2DConditionModel,
    scheduler: Scheduler,
    latents: torch.Tensor,
    prompts: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """No step waits for the GPU: all that it reads is in host memory, and goes to the kernel by value."""
    table = gk.step_coefficients(scheduler)
    timesteps = scheduler.timesteps.to(latents.device)
    sigmas = getattr(scheduler, "sigmas", torch.zeros(len(table))).tolist()  # DDIM does not scale its input
    for timestep, sigma, coefficients in zip(timesteps, sigmas, table):
        inputs = torch.cat([latents] * 2) / (sigma**2 + 1) ** 0.5
        uncond, cond = unet(inputs, timestep, prompts).sample.chunk(2)
        latents = gk.guided_step(latents, uncond, cond, scale, coefficients)
    return latents


def sample_stock(
    unet: UNet2DConditionModel,
    scheduler: Scheduler,
    latents: torch.Tensor,
    prompts: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    for timestep in scheduler.timesteps:
        inputs = scheduler.scale_model_input(torch.cat([latents] * 2), timestep)
        uncond, cond = unet(inputs, timestep, prompts).sample.chunk(2)
        latents = scheduler.step(uncond + scale * (cond - uncond), timestep, latents).prev_sample
    return latents


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scheduler", choices=["ddim", "euler"], default="ddim")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=3)
    parser.add_argument("--guidance", type=float, default=7.5)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # its rounding would drown the difference printed below
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    unet.to(device).eval()
    scheduler = DDIMScheduler(clip_sample=False) if args.scheduler == "ddim" else EulerDiscreteScheduler()
    scheduler.set_timesteps(args.steps)
    noise = torch.randn(args.batch, 4, 8, 8).to(device) * scheduler.init_noise_sigma
    prompts = torch.randn(2 * args.batch, 7, 32).to(device)  # the empty prompts, then the real ones

    expected = sample_stock(unet, scheduler, noise, prompts, args.guidance)
    with gk.fuse(unet) as report, global_mode():
        latents = sample_fused(unet, scheduler, noise, prompts, args.guidance)
    print(report)
    difference = (latents - expected).abs().max() / expected.abs().max()
    print(f"largest difference from {type(scheduler).__name__}, relative: {difference:.1e}")


if __name__ == "__main__":
    main()

"""One step of a full-size UNet in global mode, beside plain PyTorch on one device.

    globalmode run -n 2 -m benchmarks.unet [--batch 2 16] [--dtype float16]

The model has the shape of Stable Diffusion 1.5's, 860 million parameters, with random weights. A time is the
median of several steps on the slowest rank. It fails if a result differs or its work was not split.
"""

import argparse
import math
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import globalmode_kernels as gk
import torch
from diffusers import UNet2DConditionModel

import globalmode as gm
from globalmode.comm import objects, world
from globalmode.programs import budget, calls

# Of the result's norm. The model's response to another prompt must be over twice as large.
TOLERANCES = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 5e-2}
WAYS = {
    "global mode": lambda unet: [gm.global_mode()],
    "global mode, op by op": lambda unet: [gm.global_mode(data_parallel=False)],
    "global mode, fused": lambda unet: [gk.fuse(unet), gm.global_mode()],
    "global mode, CUDA graph": lambda unet: [
        mock.patch.dict(os.environ, GLOBALMODE_CUDA_GRAPHS="1"),
        gm.global_mode(),
    ],
}


def seconds(
    step: Callable[[], object], device: torch.device, rounds: int, barrier: Callable[[], None]
) -> float:
    wait, times = torch.get_device_module(device).synchronize, []
    for _ in range(rounds):
        wait()
        barrier()
        start = time.perf_counter()
        step()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The error of the worst sample, relative to its norm."""
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def compare(unet: UNet2DConditionModel, batch: int, args: argparse.Namespace) -> bool:
    device, tolerance = unet.device, TOLERANCES[args.dtype]
    latents = torch.randn(batch, 4, args.latent, args.latent).to(device, unet.dtype)
    prompts = (4 * torch.randn(batch, 77, 768)).to(device, unet.dtype)
    timestep = torch.tensor(500, device=device)

    def step() -> torch.Tensor:
        return unet(latents, timestep, prompts).sample

    expected = step()
    assert distance(unet(latents, timestep, -prompts).sample, expected) > 2 * tolerance
    objects.barrier()
    plain = objects.broadcast_object(
        seconds(step, device, args.rounds, lambda: None) if gm.rank() == 0 else 0
    )
    print(f"summary: batch {batch}, plain PyTorch: {plain * 1e3:.1f} ms")
    holds = True
    for name, contexts in WAYS.items():
        calls.sites_of(unet).clear()
        try:
            with ExitStack() as stack:
                for context in contexts(unet):
                    stack.enter_context(context)
                for _ in range(args.warm_up):
                    step()
                with gm.trace() as log:
                    got = gm.gather(step())
                own = seconds(step, device, args.rounds, objects.barrier)
        except Exception as error:
            traceback.print_exc()
            print(f"summary: batch {batch}, {name}: {type(error).__name__}")
            holds = False
            continue
        slowest, error = map(max, zip(*objects.all_gather_object((own, distance(got, expected)))))
        is_right, is_split = error <= tolerance, gm.world_size() == 1 or log.split_fraction > 0.9
        notes = f", {log.split_fraction:.0%} split" if gm.world_size() > 1 else ""
        notes += ", replayed" * (log.replays == [type(unet).__name__])
        print(
            f"summary: batch {batch}, {name}: {slowest * 1e3:.1f} ms, {plain / slowest:.2f}x, "
            f"error {error:.0e}{notes}{'' if is_right else ', WRONG'}{'' if is_split else ', NOT SPLIT'}"
        )
        holds &= is_right and is_split
    return holds


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=list(TOLERANCES), help="float16 on a GPU, float32 on a CPU")
    parser.add_argument("--batch", type=int, nargs="+", default=[2, 16])
    parser.add_argument("--latent", type=int, default=64, help="height and width; 64 is a 512 x 512 image")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--warm-up", type=int, default=3)
    args = parser.parse_args()
    args.dtype = args.dtype or ("float16" if args.device == "cuda" else "float32")
    device = world.local_device(gm.placement(args.device).type)
    budget.FREE_SECONDS = math.inf  # One run records the model for each way and batch size.
    torch.manual_seed(0)
    with device:
        unet = UNet2DConditionModel(sample_size=args.latent, cross_attention_dim=768).eval()
    torch.nn.Module.to(unet, getattr(torch, args.dtype))
    is_shared = device.type == "cuda" and gm.world_size() > torch.cuda.device_count()
    print(
        f"summary: {unet.num_parameters() / 1e6:.0f}M parameters, {args.dtype}, latents of {args.latent}, "
        f"{gm.world_size()} rank(s){' sharing a GPU, so no speed-up is possible' if is_shared else ''}"
    )
    return 0 if all([compare(unet, batch, args) for batch in args.batch]) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The host time of each kind of block, fused and stock, with a driver that launches nothing.

    python -m benchmarks.fusion_host

A GPU at small batch is bound by this time. The blocks are so narrow that the CPU's arithmetic hardly counts.
The stock block pays for its small CPU kernels, and neither pays for a launch. Each time is the least of many,
taken in turns. It fails if a fused block is slower.
"""

import argparse
import sys
import timeit
from collections.abc import Iterator
from typing import Any

import globalmode_kernels as gk
import torch
from diffusers import Transformer2DModel
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward, JointTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers import transformer_flux as flux
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from globalmode_kernels.runtime import drivers
from globalmode_kernels.runtime.kernel import Kernel

CALLS_PER_ROUND = 40


class IdleDriver:
    multiprocessors = 132

    def is_capturing(self) -> bool:
        return False

    def launch(self, entry: Any, blocks: int, block: tuple[int, int], args: tuple[Any, ...]) -> None:
        pass


def blocks() -> Iterator[tuple[str, torch.nn.Module, tuple[Any, ...]]]:
    image, tokens, text = torch.randn(2, 16, 2, 2), torch.randn(2, 4, 16), torch.randn(2, 2, 16)
    time_embedding = torch.randn(2, 16)
    yield "UNet ResNet", ResnetBlock2D(in_channels=16, temb_channels=16, groups=2), (image, time_embedding)
    widening = ResnetBlock2D(in_channels=16, out_channels=24, temb_channels=None, groups=2)
    yield "VAE ResNet, widening", widening, (image, None)
    yield "GEGLU", GEGLU(16, 16), (tokens,)
    yield "UNet feed-forward", FeedForward(16), (tokens,)
    yield (
        "UNet transformer block",
        BasicTransformerBlock(16, 2, 8, cross_attention_dim=16),
        (tokens, None, text),
    )
    yield (
        "UNet transformer",
        Transformer2DModel(2, 8, 16, norm_num_groups=2, cross_attention_dim=16),
        (image, text),
    )
    yield "SD3", JointTransformerBlock(16, 2, 8), (tokens, text, time_embedding)
    yield "SD3.5", JointTransformerBlock(16, 2, 8, qk_norm="rms_norm"), (tokens, text, time_embedding)
    joint = (tokens, text, time_embedding, torch.randn(2, 6, 8).unbind())
    yield "Flux double", flux.FluxTransformerBlock(16, 2, 8), joint
    yield "Flux single", flux.FluxSingleTransformerBlock(16, 2, 8), joint
    video = (tokens, text, torch.randn(2, 6, 16), torch.randn(2, 1, 4, 1, 8).unbind())
    yield "Wan", WanTransformerBlock(16, 32, 2, cross_attn_norm=True), video


def least_times(block: torch.nn.Module, inputs: tuple[Any, ...], rounds: int) -> tuple[float, float]:
    """Stock and fused. They take turns, so that a change of clock speed hits both alike."""
    stock, fused = [], []
    for _ in range(rounds):
        stock += timeit.repeat(lambda: block(*inputs), number=1, repeat=CALLS_PER_ROUND)
        with gk.fuse(block):
            fused += timeit.repeat(lambda: block(*inputs), number=1, repeat=CALLS_PER_ROUND)
    return min(stock), min(fused)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    torch.set_default_dtype(getattr(torch, args.dtype))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # No kernel fills its result, and stray values must not slow the matmuls.
    drivers.DRIVERS[torch.device("cpu")] = IdleDriver()
    Kernel.is_trusted = lambda *_: True  # type: ignore[method-assign]

    print("| block | stock, us | fused, us | fused / stock |\n|---|---|---|---|")
    slower = []
    for name, block, inputs in blocks():
        times = least_times(block.eval(), inputs, args.rounds)
        print(
            f"| {name} | {times[0] * 1e6:.0f} | {times[1] * 1e6:.0f} | {times[1] / times[0]:.2f} |",
            flush=True,
        )
        slower += [name] * (times[1] > times[0])
    print(f"\nsummary: slower when fused: {', '.join(slower) or 'none'}")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())

"""One step of whole models: stock, fused and under torch.compile, each eager and as a CUDA graph.

    python -m benchmarks.fused_models [--only flux] [--dtype bfloat16]

The models have their published sizes and random weights. A first call includes `fuse` or compiling, with
whatever their caches on disk hold. It fails if a result differs from the stock model's.
`--device cpu` only checks this script: it runs the references in small models, and compiles to eager ops.
"""

import argparse
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import diffusers
import globalmode_kernels as gk
import torch
from globalmode_kernels.runtime.drivers import can_launch

from benchmarks.kernels import replaying, seconds
from benchmarks.unet import TOLERANCES, distance
from tests.kernels import models as small

FLUX_AIM = 1.2
KINDS = ("eager", "graph")
# How to build each model, and the shapes of its inputs.
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], list[tuple[int, ...]]]] = {
    "unet": (
        lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768),
        [(2, 4, 64, 64), (2,), (2, 77, 768)],
    ),
    "vae": (
        lambda: diffusers.models.autoencoders.vae.Decoder(
            4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)
        ),
        [(1, 4, 128, 128)],
    ),
    "sd3": (
        lambda: diffusers.SD3Transformer2DModel(
            num_layers=24, num_attention_heads=24, caption_projection_dim=1536, pos_embed_max_size=192
        ),
        [(2, 16, 128, 128), (2, 333, 4096), (2, 2048), (2,)],
    ),
    "flux": (
        lambda: diffusers.FluxTransformer2DModel(),
        [(1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3)],
    ),
    "wan": (
        lambda: diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30),
        [(1, 16, 21, 60, 104), (1,), (1, 512, 4096)],
    ),
}


def built(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, tuple[torch.Tensor, ...]]:
    if device.type == "cpu":
        return small.built(getattr(small, name), dtype=dtype)
    make, shapes = MODELS[name]
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)  # Flux in float32 would need 48 GB.
    try:
        with device:
            model = make().eval()
    finally:
        torch.set_default_dtype(torch.float32)
    return model.to(device), tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)


def measure(model: Any, inputs: Any, way: str, rounds: int) -> tuple[torch.Tensor, float, dict[str, float]]:
    """The result, the first call's time, and a later call's: eager and, on a GPU, from a graph."""
    device = inputs[0].device
    wait = torch.get_device_module(device).synchronize
    with ExitStack() as stack:
        wait()
        start = time.perf_counter()
        if way == "fused":
            stack.enter_context(gk.fuse(model))
        elif way == "torch.compile":
            stack.callback(torch.compiler.reset)
            model = torch.compile(
                model, dynamic=False, backend="eager" if device.type == "cpu" else "inductor"
            )
        result = small.output(model, inputs)
        wait()
        first = time.perf_counter() - start
        loops: dict[str, Any] = {"eager": lambda: model(*inputs)}
        loops["eager"]()
        if device.type == "cuda":
            loops["graph"] = replaying(loops["eager"])
        return result, first, seconds(loops, device, rounds)


def compare(name: str, args: argparse.Namespace) -> bool:
    model, inputs = built(name, torch.device(args.device), getattr(torch, args.dtype))
    expected, first, stock = measure(model, inputs, "stock", args.rounds)
    holds = True
    for way in ("stock", "fused", "torch.compile"):
        result, times = expected, stock
        if way != "stock":
            result, first, times = measure(model, inputs, way, args.rounds)
        error = distance(result, expected)
        holds &= error <= TOLERANCES[args.dtype]
        cells = [
            f"{times[k] * 1e3:.1f} | {stock[k] / times[k]:.2f}x" if k in times else "- | -" for k in KINDS
        ]
        print(f"| {name}, {way} | {first:.2f} | {' | '.join(cells)} | {error:.0e} |", flush=True)
        if way == "fused" and args.device == "cuda":
            gain = stock["eager"] / times["eager"]
            missed = f", below {FLUX_AIM}x" * (name == "flux" and gain < FLUX_AIM)
            print(f"summary: fused {name} is {gain:.2f}x as fast as stock{missed}")
    return holds


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=list(TOLERANCES), default="bfloat16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=list(MODELS), nargs="+", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.device == "cuda" and not can_launch():
        print("This needs an NVIDIA GPU and CuPy: see docs/gpu.md.", file=sys.stderr)
        return 1
    warnings.simplefilter("error", gk.KernelWarning)

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, small models, references only"
    print(f"{hardware}, torch {torch.__version__}, {args.dtype}. Ratios above 1 are faster than stock.\n")
    print("| model | first call, s | eager, ms | speed | graph, ms | speed | error |\n" + "|---" * 7 + "|")
    right = 0
    for name in args.only:
        try:
            right += compare(name, args)
        except Exception as error:
            traceback.print_exc()
            print(f"summary: {name}: {type(error).__name__}", flush=True)
    print(f"\nsummary: {right} of {len(args.only)} models are right")
    return 0 if right == len(args.only) else 1


if __name__ == "__main__":
    sys.exit(main())

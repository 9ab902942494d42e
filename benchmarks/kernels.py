"""Each kernel beside eager PyTorch, torch.compile and a plain copy of as many bytes.

    python benchmarks/kernels.py [--dtype float16] [--only geglu]

Two times are given for each: `call` is a loop of calls from Python, which small shapes spend on the host;
`device` is the same calls replayed from a CUDA graph. Bandwidth is the least traffic that the op needs (each
input read once, each result written once) over its device time, as a share of a copy's. Inputs rotate
through more memory than the cache holds. `--device cpu` only checks this script: it runs the references.
"""

import argparse
import math
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import globalmode_kernels as gk
import torch
from globalmode_kernels.runtime.drivers import can_launch
from torch.nn.functional import gelu, group_norm, layer_norm, rms_norm, silu

ROTATED_BYTES = 256 << 20
LARGE_BYTES = 32 << 20
Draw = Callable[..., torch.Tensor]


class Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    make: Callable[[Draw], tuple[torch.Tensor, ...]]
    reads_host: bool = False


def three_copies(heads: int, head_major: bool, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    views = [x.unflatten(2, (heads, -1)) for x in inputs]
    return tuple((x.permute(1, 2, 0, 3) if head_major else x).contiguous() for x in views)


def gated(x: torch.Tensor) -> torch.Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * gelu(gate)


def ddim_step(sample: torch.Tensor, uncond: torch.Tensor, cond: torch.Tensor) -> torch.Tensor:
    noise = uncond + 7.5 * (cond - uncond)
    return 0.8 * (sample - 0.8 * noise) / 0.6 + 0.6 * noise


def joint_heads(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """What Flux does between its projections and attention."""
    *streams, weight, cos, sin = inputs
    results = []
    for text, image in zip(streams[:2], streams[3:5]):
        x = torch.cat([rms_norm(run, weight.shape, weight, 1e-6) for run in (text, image)], 1)
        even, odd = x.unflatten(3, (-1, 2)).unbind(4)
        turned = torch.stack([-odd, even], 4).flatten(3)
        results.append((x.float() * cos[:, None] + turned.float() * sin[:, None]).to(x.dtype))
    return *results, torch.cat([streams[2], streams[5]], 1)


def prepared_heads(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    *streams, weight, cos, sin = inputs
    norms = {"weights": [weight] * 2, "appended_weights": [weight] * 2}
    return gk.prepare_qkv(*streams[:3], appended=streams[3:], rotary=(cos, sin), **norms)


def block_cases() -> Iterator[Case]:
    for batch, tokens, channels in ((2, 256, 1536), (1, 4096, 3072), (1, 32760, 1536)):
        size, x, row = f"{batch}x{tokens}x{channels}", (batch, tokens, channels), (batch, 1, channels)
        heads = (channels // 128, 128)
        qkv = (
            [(batch, 512, *heads)] * 3 + [(batch, tokens, *heads)] * 3 + [(128,)] + [(512 + tokens, 128)] * 2
        )
        yield Case(f"prepare_qkv {size}", prepared_heads, joint_heads, drawing(*qkv))
        yield Case(
            f"modulated_layer_norm {size}",
            gk.modulated_layer_norm,
            lambda x, scale, shift: layer_norm(x, x.shape[2:]) * (1 + scale) + shift,
            drawing(x, row, row),
        )
        yield Case(f"gated_residual {size}", gk.gated_residual, lambda x, y, g: x + g * y, drawing(x, x, row))
        yield Case(
            f"cat_gelu {size}",
            partial(gk.cat_gelu, approximate="tanh"),
            lambda first, x: torch.cat([first, gelu(x, approximate="tanh")], 2),
            drawing(x, (batch, tokens, 4 * channels)),
        )
    for x in ((2, 1280, 8, 8), (2, 320, 64, 64), (1, 128, 1024, 1024)):
        yield Case(
            f"biased_residual {'x'.join(map(str, x))}",
            partial(gk.biased_residual, scale=0.5),
            lambda x, residual, bias: (x + bias[:, None, None] + residual) / 2,
            drawing(x, x, x[1:2]),
        )


def drawing(*shapes: tuple[int, ...]) -> Callable[[Draw], tuple[torch.Tensor, ...]]:
    return lambda draw: tuple(draw(*shape) for shape in shapes)


def cases() -> Iterator[Case]:
    yield from block_cases()
    for seq, batch, hidden, heads in ((77, 2, 768, 12), (4096, 2, 320, 8), (2048, 8, 5120, 40)):
        for head_major in (False, True):
            yield Case(
                f"fused_qkv_reshape {seq}x{batch}x{hidden}{' head-major' * head_major}",
                partial(gk.fused_qkv_reshape, num_heads=heads, head_major=head_major),
                partial(three_copies, heads, head_major),
                lambda draw, shape=(seq, batch, 3 * hidden): draw(*shape).chunk(3, dim=-1),
            )
    for shape in ((2, 1280, 8, 8), (1, 320, 64, 64), (16, 320, 64, 64), (1, 128, 512, 512)):
        for layout in (torch.contiguous_format, torch.channels_last):
            suffix = " channels-last" if layout == torch.channels_last else ""
            yield Case(
                f"group_norm_silu {'x'.join(map(str, shape))}{suffix}",
                lambda x, weight, bias: gk.group_norm_silu(x, 32, weight, bias),
                lambda x, weight, bias: silu(group_norm(x, 32, weight, bias)),
                lambda draw, s=shape, f=layout: (
                    draw(*s).contiguous(memory_format=f),
                    draw(s[1]),
                    draw(s[1]),
                ),
            )
    for shape in ((2, 64, 10240), (2, 4096, 2560), (16, 4096, 2560)):
        yield Case(f"geglu {'x'.join(map(str, shape))}", gk.geglu, gated, lambda draw, s=shape: (draw(*s),))
    scale, coefficients = torch.tensor(7.5), torch.tensor([1 / 0.6, -0.8 / 0.6, math.inf, 0.8, 0, 0.6, 0])
    for shape in ((1, 4, 64, 64), (256, 16, 128, 128)):
        size = "x".join(map(str, shape))
        step = partial(gk.guided_step, guidance_scale=scale, coefficients=coefficients)
        yield Case(f"guided_step {size}", step, ddim_step, lambda draw, s=shape: draw(3, *s).unbind(), True)
        add = partial(gk.host_scalar_add, scalar=scale)
        yield Case(
            f"host_scalar_add {size}", add, lambda x: x + scale, lambda draw, s=shape: (draw(*s),), True
        )


def as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def looping(function: Callable[..., Any], inputs: Sequence[tuple[torch.Tensor, ...]]) -> Callable[[], None]:
    def loop() -> None:
        for args in inputs:
            function(*args)

    return loop


def replaying(loop: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loop()
    return graph.replay


def seconds(loops: dict[str, Callable[[], None]], device: torch.device, rounds: int) -> dict[str, float]:
    """The median time of each loop. They take turns, so that a change of clock speed hits all alike."""
    wait = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            wait()
            start = time.perf_counter()
            loop()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def measure(case: Case, device: torch.device, dtype: torch.dtype, rounds: int) -> tuple[str, list[str]]:
    """A row of the table, and the aims that it misses."""

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    first = case.make(draw)
    results = as_tuple(case.ours(*first))
    for got, expected in zip(results, as_tuple(case.eager(*(x.float() for x in first)))):
        torch.testing.assert_close(got.float(), expected, rtol=max(torch.finfo(dtype).eps, 1e-4), atol=1e-4)
    traffic = sum(x.nbytes for x in (*first, *results))
    distinct = [first] + [case.make(draw) for _ in range(min(ROTATED_BYTES // traffic, 49))]
    inputs = distinct * math.ceil(50 / len(distinct))
    sources = [(torch.empty(traffic // 2, dtype=torch.uint8, device=device),) for _ in distinct]

    torch.compiler.reset()
    loops = {
        "ours": looping(case.ours, inputs),
        "eager": looping(case.eager, inputs),
        "compile": looping(torch.compile(case.eager, dynamic=False), inputs),
        "copy": looping(torch.clone, sources * (len(inputs) // len(distinct))),
    }
    for loop in loops.values():
        loop()
    call = on_device = seconds(loops, device, rounds)
    # Ops with host inputs cannot be captured. On large shapes, a loop of calls keeps the GPU busy anyway.
    is_replayed = device.type == "cuda" and not case.reads_host
    if is_replayed:
        on_device = seconds({name: replaying(loop) for name, loop in loops.items()}, device, rounds)

    share = on_device["copy"] / on_device["ours"]
    missed = [f"slower than {peer}" for peer in ("eager", "compile") if call[peer] < call["ours"]]
    if traffic >= LARGE_BYTES and share < 0.8:
        missed.append(f"{share:.0%} of the copy's bandwidth, below 80%")
    if case.name.startswith("fused_qkv") and call["eager"] < 1.5 * call["ours"]:
        missed.append(f"{call['eager'] / call['ours']:.2f}x three copies, below 1.5x")

    def cells(times: dict[str, float]) -> str:
        ratios = " | ".join(f"{times[peer] / times['ours']:.2f}x" for peer in ("eager", "compile"))
        return f"{times['ours'] / len(inputs) * 1e6:.1f} | {ratios}"

    bandwidth = f"{share:.0%}" if is_replayed or traffic >= LARGE_BYTES else "-"
    row = (
        f"| {case.name} | {cells(call)} | {cells(on_device) if is_replayed else '- | - | -'} | {bandwidth} |"
    )
    return row, [f"{case.name}: {aim}" for aim in missed]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--rows", type=int, help="run no more rows than this")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if args.device == "cuda" and not can_launch():
        print("This needs an NVIDIA GPU and CuPy: see docs/gpu.md.", file=sys.stderr)
        return 1
    chosen = [case for case in cases() if args.only in case.name][: args.rows]
    if not chosen:
        parser.error(f"no row has {args.only!r} in its name")
    warnings.simplefilter("error", gk.KernelWarning)

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, references only"
    print(f"{hardware}, torch {torch.__version__}, {args.dtype}. Ratios above 1 mean that ours is faster.\n")
    print(
        "| op | call, us | eager | compile | device, us | eager | compile | bandwidth |\n" + "|---" * 8 + "|"
    )
    missed, failed, meeting = [], 0, 0
    for case in chosen:
        try:
            row, aims = measure(case, torch.device(args.device), getattr(torch, args.dtype), args.rounds)
        except Exception as error:
            traceback.print_exc()
            print(f"summary: {case.name}: {type(error).__name__}", flush=True)
            failed += 1
            continue
        print(row, flush=True)
        missed += aims
        meeting += not aims
    print(f"\nsummary: {len(chosen) - failed} of {len(chosen)} rows are right")
    if args.device == "cuda":
        print(f"summary: {meeting} meet every aim", *missed, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

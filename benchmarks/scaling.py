"""A model, not a measurement: one denoising step of full-size Flux and SDXL on many GPUs.

    python -m benchmarks.scaling

The networks run on the meta device. Each heavy call is cut as `within_samples=True` cuts it, and the planner
gives its bytes. A step is the busiest rank's arithmetic plus its collectives, with no overlap between them.
"""

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from torch.utils.flop_counter import FlopCounterMode

from globalmode import sbp
from globalmode.boxing import plan
from globalmode.layouts import Layout, Placement
from globalmode.mode import within_samples

FLOPS, LATENCY, BYTES_PER_ELEMENT = 400e12, 100e-6, 2
BANDWIDTHS = {"NVLink": 300e9, "PCIe": 25e9}


def flux():
    inputs = [
        torch.empty(shape) for shape in [(1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3)]
    ]
    FluxTransformer2DModel()(*inputs)


def sdxl():
    UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )(torch.empty(2, 4, 128, 128), torch.empty(()), torch.empty(2, 77, 2048))


class Calls(torch.overrides.TorchFunctionMode):
    """Each call that does arithmetic or needs other ranks: its function, its arguments and its flops."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (F.linear, F.conv2d, F.group_norm, F.scaled_dot_product_attention):
            return func(*args, **(kwargs or {}))
        with FlopCounterMode(display=False) as counter:
            result = func(*args, **(kwargs or {}))
        self.seen.append((func, [*args, *(kwargs or {}).values()], counter.get_total_flops()))
        return result


def sent(tensor, ranks, source, target):
    layouts = (Layout.of(Placement("cpu", range(ranks)), [each], tensor.shape) for each in (source, target))
    return plan(*layouts).elements_sent(0)


def cost(func, args, ranks):
    """The busiest rank's share of the call's arithmetic, and the elements it sends in each collective."""
    x, batch = args[0], within_samples.share(len(args[0]), ranks)
    if func is F.scaled_dot_product_attention:
        if within_samples.is_left_alone(x, ranks):
            return batch, []
        heads, tokens = sbp.split(1), sbp.split(2)
        if within_samples.goes_by_heads(*args[:3], ranks, is_causal=False, has_rule_by_queries=True):
            swaps = [sent(each, ranks, tokens, heads) for each in args[:3]]
            return within_samples.share(x.shape[1], ranks), [*swaps, sent(x, ranks, heads, tokens)]
        return within_samples.share(x.shape[2], ranks), [
            sent(t, ranks, tokens, sbp.broadcast) for t in args[1:3]
        ]
    parts = within_samples.part_dims(F.conv2d if func is F.group_norm else func, x)
    if (dim := within_samples.choose(x, 0, len(x), parts, ranks)) is None:
        return batch, []
    halo = x.numel() // x.shape[dim] * (args[1].shape[dim] - 1) if func is F.conv2d else 0
    messages = [2 * len(x) * args[1] * (ranks - 1)] if func is F.group_norm else [halo] * bool(halo)
    return within_samples.share(x.shape[dim], ranks), messages


print(f"| model | GPUs | collectives | MB sent by a rank | {' | '.join(BANDWIDTHS)} |\n|{'---|' * 6}")
for name, step in {"Flux": flux, "SDXL": sdxl}.items():
    with torch.device("meta"), torch.no_grad(), Calls() as calls:
        step()
    alone = sum(flops for *_, flops in calls.seen) / FLOPS
    for ranks in 2, 4, 8, 16, 32, 64:
        costs = [(flops, *cost(func, args, ranks)) for func, args, flops in calls.seen]
        messages = [elements * BYTES_PER_ELEMENT for *_, each in costs for elements in each]
        fixed = sum(flops * share for flops, share, _ in costs) / FLOPS + len(messages) * LATENCY
        speedups = " | ".join(
            f"{alone / (fixed + sum(messages) / rate):.1f}x" for rate in BANDWIDTHS.values()
        )
        print(f"| {name} | {ranks} | {len(messages)} | {sum(messages) / 1e6:,.0f} | {speedups} |")

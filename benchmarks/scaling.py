"""A model, not a measurement: one denoising step of full-size Flux and SDXL on many GPUs.

    python -m benchmarks.scaling

The networks run on the meta device. Each heavy call is cut as `within_samples=True` cuts it, and the planner
gives its bytes. A step is the busiest rank's arithmetic plus its collectives, with no overlap between them.
"""

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from torch.utils.flop_counter import FlopCounterMode

from globalmode.boxing import plan
from globalmode.layouts import Placement
from globalmode.mode.within_samples import HeavyCall, evenly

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


def way_of(func, args, home, is_asked):
    x = args[0]
    call = HeavyCall(F.conv2d if func is F.group_norm else func, args, x, home, is_asked, may_use_grid=True)
    if func is F.scaled_dot_product_attention:
        return call.for_attention(*args[1:3], is_causal=False, has_rule_by_queries=True)
    return call.for_layer(0, len(x))


def cost(func, args, home):
    """The busiest rank's share of the call's arithmetic, and the elements it sends in each collective."""
    x, ranks, way = args[0], len(home.flat), way_of(func, args, home, is_asked=True)

    def sent(tensor, source, target):
        layouts = (evenly(home, tuple(tensor.shape), dim, way.groups).layout for dim in (source, target))
        return plan(*layouts).elements_sent(0)

    parts = ranks // way.groups
    if way.dim is None or func is F.linear:
        return way.share, []
    if func is F.group_norm:
        return way.share, [4 * args[1] * (parts - 1)]  # two float32 moments for each group
    if func is F.conv2d:
        row = x.numel() // way.groups // x.shape[way.dim]
        return way.share, [row * min(parts - 1, 2)] * (args[1].shape[way.dim] > 1)
    if way.dim == 1:
        return way.share, [*(sent(each, 2, 1) for each in args[:3]), sent(x, 1, 2)]
    return way.share, [sent(each, 2, None) for each in args[1:3]]


print(f"| model | GPUs | collectives | MB sent by a rank | {' | '.join(BANDWIDTHS)} | cut unasked |")
print("|---" * 7 + "|")
torch.set_default_dtype(torch.bfloat16)
for name, step in {"Flux": flux, "SDXL": sdxl}.items():
    with torch.device("meta"), torch.no_grad(), Calls() as calls:
        step()
    alone = sum(flops for *_, flops in calls.seen) / FLOPS
    for ranks in 2, 4, 8, 16, 32, 64:
        home = Placement("cpu", range(ranks))
        unasked = any(way_of(func, args, home, False).dim is not None for func, args, _ in calls.seen)
        costs = [(flops, *cost(func, args, home)) for func, args, flops in calls.seen]
        messages = [elements * BYTES_PER_ELEMENT for *_, each in costs for elements in each]
        fixed = sum(flops * share for flops, share, _ in costs) / FLOPS + len(messages) * LATENCY
        speedups = " | ".join(
            f"{alone / (fixed + sum(messages) / rate):.1f}x" for rate in BANDWIDTHS.values()
        )
        traffic = f"{len(messages)} | {sum(messages) / 1e6:,.0f}"
        print(f"| {name} | {ranks} | {traffic} | {speedups} | {'yes' if unasked else 'no'} |")

"""`to_global` beside `DTensor.redistribute`, and the time that a rank takes to plan for 1,024 ranks.

    globalmode run -n 2 benchmarks/boxing.py

The two alternate within one run, on the same pieces, and their results are compared first. A time is the
median over rounds of the slowest rank's mean; a ratio below 1 means that globalmode is faster.
"""

import argparse
import gc
import itertools
import statistics
import time

import torch
import torch.distributed as dist

import globalmode as gm
from globalmode.boxing import geometry, plan
from globalmode.layouts import Layout, Placement
from globalmode.sbp import broadcast, partial_sum, split

CASES = [
    (split(0), split(1)),
    (split(0), broadcast),
    (split(1), broadcast),
    (partial_sum, split(0)),
    (partial_sum, broadcast),
    (broadcast, split(0)),
]
SIZES = {"1 KB": ((16, 16), 100), "64 MB": ((4096, 4096), 1)}  # The shape, and the calls in a round.


def timed(call, repeats, device):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def compare(placement, source, target, shape, repeats, rounds):
    """Our seconds per call, and DTensor's."""
    tensor = gm.to_global(torch.randn(shape), placement, source)
    peer = gm.to_dtensor(tensor)
    placements = gm.to_dtensor(tensor.to_global(sbp=target)).placements
    calls = [lambda: tensor.to_global(sbp=target), lambda: peer.redistribute(peer.device_mesh, placements)]
    torch.testing.assert_close(gm.gather(calls[0]()), calls[1]().full_tensor())
    times = [[timed(call, repeats, placement.type) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def planning_times():
    """Seconds for one rank to plan and list its own moves, with nothing cached, for each pair of layouts."""
    ranks, entries = torch.arange(1024), [broadcast, partial_sum, split(0), split(1)]
    layouts = [
        Layout.of(Placement("cpu", grid), sbp, (4096, 4096))
        for grid in (ranks, ranks[512:], ranks.view(32, 32))
        for sbp in itertools.product(entries, repeat=grid.ndim)
    ]
    times = []
    gc.freeze()  # Or a collection that walks all of torch's objects lands in some plan's time.
    for source, target in itertools.product(layouts, repeat=2):
        geometry.seating.cache_clear()
        plan.cache_clear()
        start = time.perf_counter()
        plan(source, target).elements_sent(600)
        times.append(time.perf_counter() - start)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    args = parser.parse_args()
    if gm.world_size() < 2:
        parser.error("boxing needs several ranks: start this with `globalmode run -n 2`")
    placement = gm.placement("cuda" if torch.cuda.is_available() else "cpu")
    show = print if gm.rank() == 0 else lambda line: None

    show(f"{gm.world_size()} {placement.type} ranks, {torch.get_num_threads()} thread(s) each\n")
    show("| conversion | size | globalmode, ms | DTensor, ms | ratio |\n|---|---|---|---|---|")
    for size, (source, target) in itertools.product(args.sizes, CASES):
        ours, theirs = compare(placement, source, target, *SIZES[size], args.rounds)
        show(
            f"| {source} to {target} | {size} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ours / theirs:.2f} |"
        )

    if gm.rank() == 0:
        times = planning_times()
        show(
            f"\nPlanning for 1,024 ranks, over {len(times)} pairs of layouts: "
            f"median {statistics.median(times) * 1e3:.0f} ms, longest {max(times) * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    main()

"""Time globalmode beside its peers, taking turns in one run, with one thread per rank.

    globalmode run -n 2 -m benchmarks.speed [WORKLOAD ...] [--chart docs/speed.png]

A time is the median over the rounds of the slowest rank's time, after a warm-up. A ratio is the median of
each round's own ratio. Peak memory is the largest resident set of any rank during one more call (Linux).
"""

import argparse
import ctypes
import gc
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import globalmode as gm
from benchmarks import workloads as w

WARM_CALLS = 3  # after the first; a module is replayed from its fourth call on


@dataclass
class Measured:
    name: str
    seconds: dict[str, list[float]]
    first_call: dict[str, float]
    peak: dict[str, float]

    def median(self, way):
        return statistics.median(self.seconds[way])

    def ratio(self, way, peer):
        return statistics.median(a / b for a, b in zip(self.seconds[way], self.seconds[peer]))


def largest(value):
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def timed(function, calls=1):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    return largest((time.perf_counter() - start) / calls), result


def resident_megabytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def release_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def peak_megabytes(function):
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    function()
    return largest(resident_megabytes("VmHWM"))


def measure(work):
    first_call, results = {}, {}
    for way, function in work.ways.items():
        first_call[way], _ = timed(function)
        for _ in range(WARM_CALLS):
            results[way] = function()
    if gm.rank() == 0:
        expected = next(
            results[way] for way in (w.ALONE, w.BUSY, w.PLAIN, w.DDP, w.BY_HAND) if way in results
        )
        for way, result in results.items():
            limit = work.tolerance * expected.abs().max().item()
            torch.testing.assert_close(
                result, expected, rtol=0, atol=limit, msg=f"{work.name}: {way} is wrong"
            )
    seconds = {way: [] for way in work.ways}
    for turn in range(work.rounds):
        for way in list(work.ways)[:: -1 if turn % 2 else 1]:
            seconds[way].append(timed(work.ways[way], work.calls)[0])
    peak = {way: peak_megabytes(function) for way, function in work.ways.items()}
    return Measured(work.name, seconds, first_call, peak)


def summary(m):
    times = ", ".join(f"{way} {m.median(way) * 1e3:,.{m.median(way) < 0.1:d}f} ms" for way in m.seconds)
    if w.DTENSOR in m.seconds:
        added = (m.ratio(w.OP_BY_OP, w.PLAIN) - 1) / (m.ratio(w.DTENSOR, w.PLAIN) - 1)
        verdict = (
            f"op by op adds {added:.2f} of what DTensor adds, first call {m.first_call[w.OP_BY_OP]:.2f} s "
            f"(DTensor {m.first_call[w.DTENSOR]:.0f} s); "
            f"data_parallel {m.ratio(w.DATA_PARALLEL, w.PLAIN):.2f}x plain"
        )
        return f"| {m.name} | {times} | {verdict} | |"
    if w.BUSY in m.seconds:
        verdict = f"{m.ratio(w.BUSY, w.OURS):.2f}x as fast as one process"
        if w.ULYSSES in m.seconds:
            verdict += f"; {m.ratio(w.OURS, w.ULYSSES):.2f}x the time of {w.ULYSSES}"
        return f"| {m.name} | {times} | {verdict} | |"
    peer = w.DDP if w.DDP in m.seconds else w.BY_HAND
    verdict = f"{m.ratio(w.OURS, peer):.2f}x the time of {peer}"
    if w.ALONE in m.seconds:
        verdict += f"; {m.ratio(w.ALONE, w.OURS):.2f}x as fast as one thread"
        verdict += f", and {m.ratio(w.THREADS, w.OURS):.2f}x as fast as {gm.world_size()} threads"
    return f"| {m.name} | {times} | {verdict} | {m.peak[w.OURS] / m.peak[peer]:.2f}x |"


def draw(measured, path):
    import matplotlib

    matplotlib.use("Agg")
    import matplotlib.pyplot as plt

    rows = [m for m in measured if w.ALONE in m.seconds][::-1]
    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.5 * len(rows)), layout="constrained")
    for shift, way, colour in (0.19, w.OURS, "#1f6feb"), (-0.19, w.BY_HAND, "#b1bac4"):
        speedups = [m.ratio(w.ALONE, way) for m in rows]
        bars = axes.barh([i + shift for i in range(len(rows))], speedups, 0.36, color=colour, label=way)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [m.name for m in rows])
    axes.set_xlabel(f"speed-up over one thread, on {gm.world_size()} CPU ranks with one thread each")
    axes.axvline(1, color="#57606a", linewidth=0.8, linestyle=":")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(w.WORKLOADS)}; default all"
    )
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if unknown := set(args.names) - set(w.WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(w.WORKLOADS)}")
    if gm.world_size() < 2:
        parser.error("this needs ranks: globalmode run -n 2 -m benchmarks.speed")
    torch.set_num_threads(1)
    gm.placement("cpu")
    print("| work | median time | result | peak memory beside the peer |\n|---|---|---|---|")
    measured = []
    for name in args.names or w.WORKLOADS:
        measured.append(measure(w.WORKLOADS[name]()))
        print(summary(measured[-1]), flush=True)
    if args.chart and gm.rank() == 0:
        draw(measured, args.chart)


if __name__ == "__main__":
    main()

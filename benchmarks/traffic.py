"""Bytes and collectives in one guided denoising step, as the number of ranks grows.

    globalmode run -n 8 -m benchmarks.traffic      # measured, with one prompt per rank
    python -m benchmarks.traffic                   # from the planner, up to 1,024 ranks

Bytes are those of the busiest rank, in units of the latents that one rank holds.
"""

from contextlib import ExitStack

import globalmode as gm
from globalmode import sbp
from globalmode.boxing import plan
from globalmode.layouts import Layout, Placement, balanced


def measured():
    from examples import tiny_models
    from globalmode.comm.objects import all_gather_object

    pipe, logs, tracing = tiny_models.stable_diffusion(), [], ExitStack()
    pipe.set_progress_bar_config(disable=True)

    def between_steps(pipe, step, timestep, tensors):
        tracing.close()
        logs.append((tracing.enter_context(gm.trace()), tensors["latents"].to_local().nbytes))
        return tensors

    with gm.global_mode(), tracing:
        pipe(["a fox"] * gm.world_size(), num_inference_steps=3, callback_on_step_end=between_steps)
    log, own_latents = logs[1]
    return len(log.collectives), max(all_gather_object(log.bytes_sent)) / own_latents


def planned(ranks):
    """Guidance sends the latents to each half of the doubled batch, and gets each half back."""
    placement, shape = Placement("cpu", range(ranks)), (ranks, 4, 64, 64)
    even, doubled = Layout.of(placement, [sbp.split(0)], shape), balanced(2 * ranks, ranks)
    first = [rows * (rank < ranks // 2) for rank, rows in enumerate(doubled)]
    halves = [Layout.of(placement, [sbp.split(0)], shape, {0: extents}) for extents in (first, first[::-1])]
    plans = [plan(*pair) for half in halves for pair in ((even, half), (half, even))]
    return len(plans), max(sum(p.elements_sent(rank) for p in plans) for rank in range(ranks)) / (4 * 64 * 64)


if gm.world_size() > 1:
    print("{} real ranks: {} collectives, {:g}x a rank's latents".format(gm.world_size(), *measured()))
else:
    for count in 2, 4, 8, 64, 1024:
        print("{} planned ranks: {} collectives, {:g}x a rank's latents".format(count, *planned(count)))

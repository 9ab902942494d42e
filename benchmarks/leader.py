"""Time an unedited script under a leader, beside two processes that each do half of it and never meet.

    python -m benchmarks.leader [JOB ...]

All processes have one thread, and the two sides take turns. A ratio is the median of each round's own ratio.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

RUN = [sys.executable, "-m", "globalmode", "run", "-q", "-n", "2", "--device", "cpu"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
JOBS = {  # each with its name and its rounds
    "ddpm": ("DDPM, batch 8", 7),
    "minilm": ("MiniLM, 256 sentences", 11),
    "flux": ("narrow Flux, 57 blocks, 10 steps", 15),
    "flux-op-by-op": ("the same, op by op", 3),
    "generate": ("distilgpt2 generate, batch 64", 7),
    "resnet8": ("ResNet-50 step, 4 per rank", 11),
    "resnet32": ("ResNet-50 step, 16 per rank", 5),
    "map": ("gm.map, 16 prompts", 7),
    "uneven": ("gm.map, 16 uneven prompts", 3),
}
WARM_CALLS = 4  # a module is replayed from its fourth call on


def turn(processes):
    """The slowest one's seconds, and all results."""
    for process in processes:
        print(file=process.stdin, flush=True)
    seconds, results = zip(*(json.loads(process.stdout.readline()) for process in processes))
    return max(seconds), np.concatenate(results)


def compare(name, rounds):
    job, _, is_op_by_op = name.partition("-")
    variables = ENVIRONMENT | {"GLOBALMODE_DATA_PARALLEL": "0" if is_op_by_op else "1"}
    with ExitStack() as stack:

        def start(command, part, parts):
            words = [*command, "-m", "benchmarks.jobs", job, str(part), str(parts)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            return stack.enter_context(subprocess.Popen(words, env=variables, text=True, **pipes))

        sides = [start([*RUN, "--leader"], 0, 1)], [start([sys.executable], part, 2) for part in range(2)]
        for _ in range(WARM_CALLS):
            ours, theirs = (turn(side)[1] for side in sides)
            np.testing.assert_allclose(ours, theirs, atol=1e-3 * abs(theirs).max() * (job != "generate"))
        return [[turn(side)[0] for side in sides] for _ in range(rounds)]


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text(
            "import torch\nprint(torch.nn.Linear(2, 2)(torch.ones(4, 2)).tolist())\n"
        )

        def seconds(command):
            start = time.perf_counter()
            subprocess.run([*command, script], check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

        return [[seconds(RUN), seconds([sys.executable])] for _ in range(7)]


def row(name, pairs):
    ours, theirs = map(statistics.median, zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    print(f"| {name} | {theirs:.2f} s | {ours:.2f} s | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    print("| work | by hand | under a leader | time |\n|---|---|---|---|")
    for job in sys.argv[1:] or [*JOBS, "start-up"]:
        if job == "start-up":
            row("start-up, beside python", start_up())
        else:
            row(JOBS[job][0], compare(job, JOBS[job][1]))

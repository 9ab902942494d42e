"""Train a 90M-parameter Llama under AdamW with `--shard-weights`, beside FSDP2's `fully_shard`.

    python -m benchmarks.sharding [memory] [time]

Memory is the most anonymous resident memory of any rank during the steps, on 4 ranks, with glibc told to give
freed blocks back. Time is that of a step on 2 ranks, with all sides alive and taking turns.
"""

import math
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

RUN = [sys.executable, "-m", "globalmode", "run", "-q", "--device", "cpu", "-n"]
SIDES = {
    "FSDP2": ["--every-rank", "-m", "benchmarks.llama_fsdp"],
    "under a leader": ["--leader", "--shard-weights", "-m", "benchmarks.llama_steps"],
    "every rank": ["--every-rank", "--shard-weights", "-m", "benchmarks.llama_steps"],
}
WARM_STEPS = 4


class Side:
    """A run that takes a step whenever a file with the step's number appears."""

    def __init__(self, name, ranks, folder, stack, variables):
        self.folder, self.steps = Path(folder, name), 0
        self.folder.mkdir()
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        words = [*RUN, str(ranks), *SIDES[name], str(self.folder)]
        self.process = stack.enter_context(
            subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True)
        )
        stack.callback((self.folder / "stop").touch)
        self.process.stdout.readline()

    def step(self):
        """Its seconds and its loss."""
        (self.folder / str(self.steps)).touch()
        self.steps += 1
        seconds, loss = map(float, self.process.stdout.readline().split())
        return seconds, loss


def family(pid):
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(member for child in children.split() for member in family(child))]


def peak_megabytes(side):
    peak, pids = 0, family(side.process.pid)
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(lambda: [side.step() for _ in range(WARM_STEPS + 2)])
        while not steps.done():
            statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
            peak = max(peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", statuses)))
            time.sleep(0.005)
        return peak / 1024, steps.result()[-1][1]


def memory():
    found = {}
    for name in SIDES:
        with TemporaryDirectory() as folder, ExitStack() as stack:
            found[name] = peak_megabytes(Side(name, 4, folder, stack, {"MALLOC_MMAP_THRESHOLD_": "65536"}))
    peer, expected = found["FSDP2"]
    for name, (peak, loss) in found.items():
        assert math.isclose(loss, expected, rel_tol=1e-3), (name, loss, expected)
        print(f"| peak memory on 4 ranks, {name} | {peak:.0f} MB | {peak / peer:.2f}x |", flush=True)


def step_time():
    with TemporaryDirectory() as folder, ExitStack() as stack:
        sides = [Side(name, 2, folder, stack, {}) for name in SIDES]
        rounds = [[side.step() for side in sides] for _ in range(WARM_STEPS + 7)][WARM_STEPS:]
    for position, name in enumerate(SIDES):
        assert math.isclose(rounds[-1][position][1], rounds[-1][0][1], rel_tol=1e-3), rounds[-1]
        seconds = statistics.median(each[position][0] for each in rounds)
        ratio = statistics.median(each[position][0] / each[0][0] for each in rounds)
        print(f"| a step on 2 ranks, {name} | {seconds:.2f} s | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    print("| Llama, 90M parameters | figure | beside FSDP2 |\n|---|---|---|")
    for job in sys.argv[1:] or ["memory", "time"]:
        {"memory": memory, "time": step_time}[job]()

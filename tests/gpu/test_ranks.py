import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu import ranks


@pytest.mark.parametrize("check", ranks.ALL_CHECKS)
@pytest.mark.parametrize(("transport", "gpus"), [("gloo", 1), ("nccl", 2)], ids=["sharing-one-gpu", "nccl"])
def test_two_ranks(transport, gpus, check):
    passes(
        gpus, "globalmode", "run", "-n", "2", "--device", "cuda", "-m", "tests.gpu.ranks", transport, check
    )


@pytest.mark.parametrize("gpus", [1, 2], ids=["sharing-one-gpu", "nccl"])
def test_a_leader(gpus):
    passes(gpus, "tests.gpu.leader", "cuda", "6")


def passes(gpus, *command):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:gpus]
    result = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible), "GLOBALMODE_TIMEOUT": "60"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0 and "the check passed" in result.stdout, result.stderr

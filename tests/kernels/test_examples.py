import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
import torch

import globalmode as gm
from tests.harness import on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *args):
    tf32 = torch.backends.cudnn.allow_tf32
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name))["main"](*args)
    torch.backends.cudnn.allow_tf32 = tf32
    return printed.getvalue()


def difference_in(output):
    return float(re.search(r"largest difference.*: (\S+)", output)[1])


@on_ranks(2)
def test_attention_matches_pytorchs_and_stays_split():
    output = output_of("fused_attention.py")
    assert "split(1), 3 of 6 rows here: no collectives, no fallbacks" in output
    assert difference_in(output) < 1e-5


@on_ranks(2)
@pytest.mark.parametrize("scheduler", ["ddim", "euler"])
def test_sampling_matches_diffusers_and_is_split(scheduler):
    with gm.trace() as log:
        output = output_of("guided_sampling.py", ["--scheduler", scheduler, "--steps", "3"])
    assert difference_in(output) < 1e-4
    assert "fused 17 group_norm_silu, 12 biased_residual and 4 geglu" in output
    assert log.split_fraction > 0.9 and not log.fallbacks

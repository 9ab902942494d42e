import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

import globalmode as gm
from tests.harness import on_ranks

pytest.importorskip("diffusers")

EXAMPLES = Path(__file__).parents[2] / "examples"


@on_ranks(4, timeout=240)
def test_pipeline_stages():
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        pipe, log, difference = runpy.run_path(str(EXAMPLES / "pipeline_stages.py"))["main"]()
    assert difference < 1e-4
    models = pipe.text_encoder, pipe.unet, pipe.vae
    holds = [any(weight.to_local().numel() for weight in model.parameters()) for model in models]
    assert holds == [gm.rank() == 0, gm.rank() in (1, 2), gm.rank() == 3]
    assert log.fallbacks == []
    between_stages = [step.name for step in log.collectives if step.name != "all_to_all"]  # that is guidance
    assert between_stages == ["scatter", "gather", "broadcast"]


@on_ranks(4)
def test_data_by_tensor_parallel():
    model, log, losses, expected = runpy.run_path(str(EXAMPLES / "data_by_tensor_parallel.py"))["main"]()
    assert losses == pytest.approx(expected, rel=1e-5) and losses[-1] < 0.95 * losses[0]
    assert [tuple(weight.to_local().shape) for weight in model.parameters()] == [(128, 64), (128,), (8, 128)]
    assert log.own_flops == log.flops / 4
    assert log.fallbacks == []

"""PyTorch's own op samples, split on the first and on the last dimension, on two ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import globalmode as gm
from tests.harness import on_ranks
from tests.ops.survey import Settings, survey, survey_op

WAYS = {
    "gradients": Settings(6, backward=True),
    "bfloat16": Settings(2, backward=True, dtype=torch.bfloat16),
    "twice": Settings(1, twice=True),
    "one rank of two": Settings(1, backward=True, ranks=[1]),
    "replayed": Settings(1, backward=True, replayed=True),
}


@on_ranks(2, timeout=600)
@pytest.mark.parametrize("way", WAYS)
def test_every_op_is_right_and_nearly_all_stay_split(way):
    outcomes = dict(survey(replace(WAYS[way], own_pieces=True)))
    assert len(outcomes) > 500
    failures = [case for outcome in outcomes.values() for case in (outcome.wrong + outcome.raised)[:1]]
    assert not failures, "\n".join(failures)
    assert not WAYS[way].replayed or sum(bool(outcome.replays) for outcome in outcomes.values()) > 500
    fell_back = [name for name, outcome in outcomes.items() if outcome.fallbacks]
    assert len(fell_back) <= len(outcomes) // 10, fell_back


@on_ranks(2)
def test_a_write_to_one_piece_of_an_input_is_found():
    def scribble(x):
        if isinstance(x, gm.GlobalTensor) and gm.rank() == 1:
            x.to_local().zero_()

    sample = SimpleNamespace(input=torch.ones(4, 2), args=(), kwargs={}, summary=str)
    info = SimpleNamespace(op=scribble, full_name="scribble", sample_inputs=lambda *_, **__: [sample])
    assert len(survey_op(info, Settings(1)).wrong) == 2
    assert len(survey_op(info, Settings(1, own_pieces=True)).wrong) == 2 * gm.rank()

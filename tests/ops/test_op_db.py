"""PyTorch's own op samples, split on the first and on the last dimension, on two ranks."""

from tests.harness import on_ranks
from tests.ops.survey import survey

SAMPLES_PER_OP = 6


@on_ranks(2, timeout=600)
def test_no_op_is_wrong_and_nearly_all_are_right():
    outcomes = dict(survey(SAMPLES_PER_OP, backward=True))
    assert len(outcomes) > 600
    assert not [outcome.wrong[0] for outcome in outcomes.values() if outcome.wrong]
    raised = [outcome.raised[0] for outcome in outcomes.values() if outcome.raised]
    assert len(raised) <= len(outcomes) // 100, "\n".join(raised)
    fell_back = [name for name, outcome in outcomes.items() if outcome.fallbacks]
    assert len(fell_back) <= len(outcomes) // 10, fell_back

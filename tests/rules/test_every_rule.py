"""Every layout that any rule allows gives plain PyTorch's answer, and every rule is put to that test."""

from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from globalmode.rules import RULES, Rule
from globalmode.rules.table import ABSENT
from tests.rules.harvest import from_op_db
from tests.rules.samples import on_cpu, on_meta
from tests.rules.simulate import Call, check

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# These reduce every dimension, so their rules allow no split.
UNSPLITTABLE = {getattr(aten, name).default for name in ("all", "any", "max", "mean", "min", "prod")}
UNSPLITTABLE |= {aten._is_all_true.default, aten._is_any_true.default}
# These have neither a CPU kernel nor a meta one.
CUDA_ONLY = {aten._thnn_fused_gru_cell.default, aten._thnn_fused_gru_cell_backward.default}


@pytest.fixture(scope="module")
def calls():
    return [*on_cpu(), *on_meta(), *from_op_db()]


@pytest.mark.timeout(600)
def test_every_rule_matches_pytorch(calls):
    splits, failures = Counter(), {}
    for call in calls:
        rule = call.rule()
        try:
            splits[call.op] += check(call, rule)
        except Exception as error:
            failures.setdefault(call.op, f"{call}\n  {rule}\n  {error!r}")
    assert not failures, "\n".join(failures.values())
    declared = {op for op in RULES if op.namespace == "aten"} - CUDA_ONLY
    assert [op for op in declared - UNSPLITTABLE if not splits[op]] == [], "rules with no sample that splits"
    assert len(splits.keys() - declared) > 200, "ops tagged pointwise were not checked"


def test_the_fused_gru_cell_has_the_rule_of_torchs_own_backward_formula():
    """That formula takes the gates where the kernel takes its workspace; both have a row for each sample."""
    gates, hidden, bias = torch.randn(5, 6), torch.randn(5, 2), torch.randn(6)
    forward = Call.of(aten._thnn_fused_gru_cell.default, gates, -gates, hidden, bias, -bias).rule()
    backward = Call.of(aten._thnn_fused_gru_cell_backward.default, hidden, torch.randn(5, 10), True).rule()
    formula = Call.of(
        aten._thnn_differentiable_gru_cell_backward.default, -hidden, gates, -gates, hidden, bias, -bias
    )
    assert check(formula, Rule(([backward.inputs[0], *forward.inputs], backward.outputs), sums=backward.sums))


def test_flops_match_torchs_counter(calls):
    ops = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
    counted = [call for call in calls if call.op.overloadpacket in ops and not call.operands[0].is_meta]
    assert {call.op.overloadpacket for call in counted} == ops
    for call in counted:
        with FlopCounterMode(display=False) as counter:
            call.run()
        assert call.rule().flops == counter.get_total_flops(), str(call)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions lack some ops")
def test_no_rule_names_a_missing_op():
    assert ABSENT == []


@pytest.mark.parametrize(
    ("op", "args", "rule"),
    [
        (aten._softmax.default, (0, False), Rule("a _ -> a _")),
        (aten.tril.default, (), Rule("a _ -> a _")),
        (aten.mean.dim, ([0],), Rule("a b -> b", sums="a")),
        (aten.sum.dim_IntList, ([0],), Rule("a b -> b")),
        (aten.add.Scalar, (1,), Rule("a b -> a b", linear=[[0]])),
        (aten.relu.default, (), Rule("a b -> a b", linear=[[0]])),
        (aten.mul.Scalar, (float("inf"),), Rule("a b -> a b", linear=[[0]])),
    ],
    ids=str,
)
def test_the_check_rejects_a_false_rule(op, args, rule):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError):
        check(Call.of(op, x, *args), rule)

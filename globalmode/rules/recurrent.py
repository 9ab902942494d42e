"""Recurrent layers. On the CPU, GRUs, plain RNNs and packed sequences arrive as matrix products.

A whole-sequence kernel that trains also returns an opaque workspace, which has no layout. Those calls
are in `engine.decompositions.recurrent`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import tensors, whole
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for

ROWS = ["n", UNSPLIT]
STEPS = [UNSPLIT, "n", UNSPLIT]


def sequence_flops(x: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * x.shape[0] * x.shape[1] * sum(weight.numel() for weight in weights if weight.ndim == 2)


@rule_for("_thnn_fused_lstm_cell")
def lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *biases: Tensor | None) -> Rule:
    return Rule(([ROWS] * 3 + [whole(bias) for bias in tensors(*biases)], [ROWS] * 3))


@rule_for("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(*args: Any) -> Rule:
    return Rule(([ROWS] * len(tensors(*args)), [ROWS] * 2 + [[UNSPLIT]] * args[-1]), sums="n")


@rule_for("_thnn_fused_gru_cell")
def gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *biases: Tensor | None) -> Rule:
    return Rule(([ROWS] * 3 + [whole(bias) for bias in tensors(*biases)], [ROWS] * 2))


@rule_for("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Rule:
    return Rule(([ROWS] * 2, [ROWS] * 3 + [[UNSPLIT]] * 2 * has_bias), sums="n")


@rule_for("_cudnn_rnn")
def cudnn(
    x: Tensor, weights: Sequence[Tensor], stride: int, flat: Tensor | None, hx: Tensor, cx: Any, *rest: Any
) -> Rule | None:
    batch_first, _dropout, training, _bidirectional, packed, dropout_state = rest[4:]
    if training or packed:
        return None
    steps = ["n", UNSPLIT, UNSPLIT] if batch_first else STEPS
    states = [STEPS] * len(tensors(hx, cx))
    inputs = [steps, *map(whole, tensors(weights, flat)), *states, *map(whole, tensors(dropout_state))]
    # Without a cell state its place is taken by a tensor of shape (0,), as is the workspace's.
    results = [steps, STEPS, STEPS if cx is not None else [UNSPLIT], [UNSPLIT], [UNSPLIT]]
    return Rule((inputs, results), batch="n", flops=sequence_flops(x, weights))

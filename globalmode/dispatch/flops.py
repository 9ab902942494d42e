"""Counting the arithmetic of heavy calls that the engine never sees, since nothing in them is global."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CONVOLUTIONS = [F.conv1d, F.conv2d, F.conv3d]
TRANSPOSED_CONVOLUTIONS = [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d]
PRODUCTS = [torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm]
ADDED_PRODUCTS = [torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm]
RECURRENT_LAYERS = [torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu]
RECURRENT_CELLS = [torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell]


def _product_flops(result: Tensor, tensors: list[Tensor]) -> int:
    return 2 * result.numel() * tensors[0].shape[-1]


def _convolution_flops(result: Tensor, tensors: list[Tensor]) -> int:
    return 2 * result.numel() * math.prod(tensors[1].shape[1:])


def _transposed_flops(result: Tensor, tensors: list[Tensor]) -> int:
    return _convolution_flops(tensors[0], tensors)


def _attention_flops(result: Tensor, tensors: list[Tensor]) -> int:
    return 2 * (tensors[0].numel() + result.numel()) * tensors[1].shape[-2]


def _weight_flops(result: Any, tensors: list[Tensor]) -> int:
    """For layers that multiply every row by each of their matrices."""
    rows = math.prod(tensors[0].shape[:-1])
    return 2 * rows * sum(t.numel() for t in tensors if isinstance(t, torch.nn.Parameter) and t.ndim == 2)


FLOP_COUNTERS: dict[Any, Callable[[Any, list[Tensor]], int]] = {
    F.linear: _product_flops,
    F.scaled_dot_product_attention: _attention_flops,
    F.multi_head_attention_forward: _weight_flops,
    **dict.fromkeys(CONVOLUTIONS, _convolution_flops),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, _transposed_flops),
    **dict.fromkeys(PRODUCTS, _product_flops),
    **dict.fromkeys(ADDED_PRODUCTS, lambda result, tensors: _product_flops(result, tensors[1:])),
    **dict.fromkeys(RECURRENT_LAYERS + RECURRENT_CELLS, _weight_flops),
}
"""Each takes a call's result and its tensors."""

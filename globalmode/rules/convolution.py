"""Convolution and its gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import only, tensors, wanted, whole
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for


def count_flops(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> int:
    stride, padding, dilation, transposed = settings[:4]
    places = x.shape[0]
    for at, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        # A list of one value stands for every dimension.
        step, pad, gap = (values[at % len(values)] for values in (stride, padding, dilation))
        places *= size if transposed else (size + 2 * pad - gap * (kernel - 1) - 1) // max(step, 1) + 1
    return 2 * places * weight.numel()


@rule_for("convolution _convolution.default")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Rule | None:
    if x.ndim != weight.ndim:
        return None
    transposed, _, groups = settings[3:6]
    space = [UNSPLIT] * (x.ndim - 2)
    o = "o" if groups == 1 else UNSPLIT
    # Splitting the input channels would add the bias once per rank.
    i = "i" if groups == 1 and bias is None else UNSPLIT
    kernel = [i, o, *space] if transposed else [o, i, *space]
    inputs = [["n", i, *space], kernel, *([o] for _ in tensors(bias))]
    return Rule((inputs, [["n", o, *space]]), sums="i", batch="n", flops=count_flops(x, weight, settings))


@rule_for("convolution_backward")
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Rule:
    mask = settings[-1]
    samples = only(x.ndim, 0, "n")
    results = wanted([samples, whole(weight), [UNSPLIT]], mask)
    flops = count_flops(x, weight, settings) * sum(mask[:2])
    return Rule(([samples, samples, whole(weight)], results), sums="n", flops=flops)


@rule_for("conv_tbc")
def time_batch_channel(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Rule:
    steps = x.shape[0] + 2 * pad - weight.shape[0] + 1
    return Rule("_ n _, _ _ o, o -> _ n o", batch="n", flops=2 * steps * x.shape[1] * weight.numel())

"""Fused attention on every backend.

None has a rule under dropout: a kernel draws by position, so only the whole op gives one process's mask.
Results that lack the batch are random-state placeholders, which nothing reads without dropout.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import broadcast_to, only, tensors, wanted, whole
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import rule_for


class _Attention:
    """The names of the dimensions of a call on (batch, heads, length, features) operands."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, *, by_query: bool = False) -> None:
        # With grouped queries, which key a head reads depends on the head's position.
        head = "h" if query.shape[-3] == key.shape[-3] == value.shape[-3] else UNSPLIT
        self.query = ["b", head, "l" if by_query else UNSPLIT, UNSPLIT]
        self.key = ["b", head, UNSPLIT, UNSPLIT]
        self.statistics = self.query[:3]
        self.inputs = [self.query, self.key, self.key]
        self.flops = 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        self.fits = query.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0]

    def mask(self, mask: Tensor | None) -> list[Sequence[str]]:
        return [broadcast_to(mask, self.query) for mask in tensors(mask)]

    def forward(self, mask: Tensor | None, extras: Sequence[Sequence[str]], dropout: float) -> Rule | None:
        if dropout or not self.fits:
            return None
        return Rule(([*self.inputs, *self.mask(mask)], [self.query, *extras]), batch="b", flops=self.flops)

    def backward(
        self, saved: Sequence[Sequence[str]], dropout: float, results: Sequence[Sequence[str]] | None = None
    ) -> Rule | None:
        if dropout or not self.fits:
            return None
        inputs = [self.query, *self.inputs, *saved]
        # The scores are computed again, then four products give the gradients.
        return Rule((inputs, results or self.inputs), sums="b h l", flops=self.flops * 5 // 2)


@rule_for("_scaled_dot_product_flash_attention_for_cpu")
def cpu(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, *, attn_mask: Any = None, **_: Any
) -> Rule | None:
    call = _Attention(q, k, v, by_query=not causal)
    return call.forward(attn_mask, [call.statistics], dropout)


@rule_for("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, attn_mask: Any = None, **_: Any
) -> Rule | None:
    dropout, causal = rest[2:]
    call = _Attention(q, k, v, by_query=not causal)
    return call.backward([call.query, call.statistics, *call.mask(attn_mask)], dropout)


@rule_for("_scaled_dot_product_flash_attention.default")
def flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, debug: bool, **_: Any
) -> Rule | None:
    call = _Attention(q, k, v, by_query=not causal)
    return None if debug else call.forward(None, [call.statistics, [UNSPLIT], [], [UNSPLIT]], dropout)


@rule_for("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Rule | None:
    call = _Attention(q, k, v, by_query=not rest[7])
    return call.backward([call.query, call.statistics, *map(whole, tensors(*rest[2:]))], rest[6])


@rule_for("_scaled_dot_product_efficient_attention")
def efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, training: bool, dropout: float, *_: Any, **__: Any
) -> Rule | None:
    call = _Attention(q, k, v)
    return call.forward(bias, [call.statistics, [], []], dropout)


@rule_for("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Rule | None:
    bias, _out, _statistics, seed, offset, dropout, mask = rest[:7]
    call = _Attention(q, k, v)
    saved = [*call.mask(bias), call.query, call.statistics, whole(seed), whole(offset)]
    return call.backward(saved, dropout, [*call.inputs, *wanted(call.mask(bias), mask[3:])])


@rule_for("_scaled_dot_product_cudnn_attention")
def cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any, **_: Any) -> Rule | None:
    _training, dropout, _causal, debug = rest
    call = _Attention(q, k, v)
    return None if debug else call.forward(bias, [[*call.statistics, UNSPLIT], [], []], dropout)


@rule_for("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Rule | None:
    _out, statistics, seed, offset, bias, lengths_q, lengths_k, _max_q, _max_k, dropout = rest[:10]
    call = _Attention(q, k, v)
    saved = [call.query, call.query[: statistics.ndim], whole(seed), whole(offset), *call.mask(bias)]
    return call.backward([*saved, *map(whole, tensors(lengths_q, lengths_k))], dropout)


def _layer_mask(mask: Tensor | None, mask_type: int | None) -> list[list[str]]:
    """Type 0 is one mask for all samples; a padding mask or a full one starts with the batch."""
    return [whole(m) if mask_type == 0 and m.ndim == 2 else only(m.ndim, 0, "b") for m in tensors(mask)]


def _layer_flops(x: Tensor, keys: Tensor, weights: Sequence[Tensor]) -> int:
    tokens = x.shape[0] * x.shape[1]
    return 2 * tokens * sum(w.numel() for w in weights if w.ndim == 2) + 4 * x.numel() * keys.shape[1]


@rule_for("_native_multi_head_attention")
def multi_head(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Rule | None:
    *parameters, mask, need_weights, average, mask_type = rest
    if mask is not None and mask_type is None:
        return None
    weights = tensors(*parameters)
    inputs = [*["b__"] * 3, *map(whole, weights), *_layer_mask(mask, mask_type)]
    results = wanted(["b__", "b__" if average else "b___"], [True, need_weights])
    return Rule((inputs, results), batch="b", flops=_layer_flops(q, k, weights))


@rule_for("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, *rest: Any) -> Rule | None:
    *parameters, mask, mask_type = rest
    if mask is not None and mask_type is None:
        return None
    weights = tensors(*parameters)
    inputs = ["b__", *map(whole, weights), *_layer_mask(mask, mask_type)]
    return Rule((inputs, ["b__"]), batch="b", flops=_layer_flops(x, x, weights))

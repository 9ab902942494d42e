"""Calls for the rules that PyTorch's op samples do not reach, or reach only with a batch of one."""

import torch
from torch import nn, randn
from torch.nn import functional as F

from tests.rules.harvest import Recorder, backward
from tests.rules.simulate import Call

aten = torch.ops.aten


def leaf(*shape):
    return randn(shape, requires_grad=True)


def elementwise():
    x, integers = randn(3, 4), torch.randint(1, 99, (3, 4))
    for name in ("eq_", "ge_", "gt_", "le_", "lt_", "ne_", "floor_divide", "floor_divide_", "__irshift__"):
        getattr(aten, name).Scalar(integers.clone(), 2)
    aten.__irshift__.Tensor(integers.clone(), integers % 3)
    for op in (aten._add_relu, aten._add_relu_):
        op.Tensor(x.clone(), randn(4))
        op.Scalar(x.clone(), 0.5)
    for op in (aten.fill.Tensor, aten.fill_.Tensor):
        op(x.clone(), torch.tensor(2.0))
    for op in (aten.gelu_, aten.hardswish_, aten.zero):
        op(x.clone())
    aten.xlogy_.Scalar_Other(x.clone(), 2)
    aten.copy(x, randn(4))
    aten.isin(integers, 5)
    aten._dirichlet_grad(torch.rand(3, 4), x.abs() + 1, x.abs() + 3)
    aten._standard_gamma_grad(x.abs() + 1, x.abs())
    torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)


def linear_or_not():
    """Whatever these declare about partial sums is checked, so a false claim fails."""
    for dtype in (torch.float32, torch.float64, torch.int64, torch.uint8, torch.complex64):
        x = torch.randint(0, 9, (3, 4)).to(dtype)
        for number in (0, 2, 0.5, float("inf"), float("nan")):
            x * number, x / number, x + number
        (
            x + x,
            x - x.flip(0),
            x + x.real.double(),
            x * x,
            x.sum(0),
            x.cumsum(0),
            torch.cat([x, x.real.double()]),
        )
        for target in (torch.bool, torch.int16, torch.int64, torch.float64, torch.complex128):
            x.to(target), x.sum(0, dtype=target), torch.zeros(3, 4, dtype=target).copy_(x)
    F.pad(randn(3, 4), (1, 1), value=2.0)


def scatters():
    x, source, index = randn(4, 5), randn(4, 3), torch.randint(0, 5, (4, 3))
    for op in (aten.scatter, aten.scatter_):
        for reduce in ("add", "multiply"):
            op.reduce(x.clone(), -1, index, source, reduce=reduce)
            op.value_reduce(x.clone(), -1, index, 2.0, reduce=reduce)
        op.src(x.clone(), 1, index[:3], source)
        op.src(x.clone(), 1, index[:1], source)
    rows = torch.tensor([3, 0, 3])
    aten._index_put_impl_(x.clone(), [None, rows], source, True)
    aten._unsafe_index_put(x, [None, rows], source, True)
    aten._unsafe_index(x, [None, rows])
    x, mask = randn(3, 4, 5, 2), randn(4, 5) > 0
    backward(leaf(3, 4, 5, 2)[:, rows, :, rows % 2])
    backward(leaf(3, 4, 5, 2)[:, rows[:, None], rows])
    x[:, mask] = 1.0
    x[:, mask] = randn(3, int(mask.sum()), 2)
    x[:, rows[:2]] = randn(1, 3, 1, 5, 1)


def products():
    a, b = randn(5, 8), randn(8, 4)
    aten._addmm_activation(randn(4), a, b)
    aten.norm.ScalarOpt_dim(a, None, [1]), aten.norm.ScalarOpt_dim_dtype(a, 1, [0], True, dtype=torch.float64)
    aten._int_mm((a * 9).char(), (b * 9).char())
    aten._weight_int8pack_mm(randn(5, 32), (randn(4, 32) * 9).char(), randn(4))
    backward(torch.conv_tbc(randn(6, 3, 4), randn(3, 4, 5), randn(5), 1))
    aten._convolution(randn(3, 2, 5), randn(4, 2, 3), None, [1], [0], [1], False, [0], 1, *[False] * 4)
    square = randn(3, 4, 4, dtype=torch.float64)
    torch.geqrf(square), torch.linalg.qr(square), torch.linalg.qr(square, "r"), square.tril()
    torch.linalg.cholesky(square @ square.mT + torch.eye(4))
    torch.linalg.solve_triangular(square.triu() + 9 * torch.eye(4), square[0], upper=True)


def images():
    x = leaf(3, 4, 6, 6)
    backward(F.pixel_shuffle(x, 2))
    backward(F.unfold(x, 2))
    backward(F.interpolate(x, size=4, mode="bicubic", antialias=True))
    if hasattr(aten, "_upsample_lanczos2d_aa"):
        backward(aten._upsample_lanczos2d_aa(x, [4, 4], False))
    F.affine_grid(randn(3, 2, 3), [3, 1, 4, 5], align_corners=False)
    statistics = randn(4), randn(4), randn(4), torch.rand(4) + 1
    aten._native_batch_norm_legit_no_training(x, *statistics, 0.1, 1e-5)
    aten._batch_norm_no_update(x, *statistics, 0.1, 1e-5)
    backward(aten._weight_norm_interface(leaf(3, 4, 2), leaf(3, 1, 1), 0)[0])


def attention():
    for heads, causal, mask in [(4, True, None), (2, False, randn(3, 1, 5, 6)), (4, False, randn(5, 6))]:
        q, k, v = leaf(3, 4, 5, 8), leaf(3, heads, 6, 8), leaf(3, heads, 6, 8)
        backward(F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True))
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x, padding = randn(3, 5, 8), torch.arange(5) > torch.tensor([[4], [2], [3]])
    with torch.no_grad():
        for masks in [(None, None), (None, padding), (torch.ones(5, 5).triu(1).bool(), padding)]:
            layer(x, *masks)
            for options in [{}, {"need_weights": False}, {"average_attn_weights": False}]:
                layer.self_attn(x, x, x, attn_mask=masks[0], key_padding_mask=masks[1], **options)


def on_cpu():
    torch.manual_seed(0)
    with Recorder() as recorder:
        for family in (elementwise, linear_or_not, scatters, products, images, attention):
            family()
    return recorder.found()


def on_meta():
    """Calls of ops that have only CUDA kernels: these check shapes, not values."""

    def half(*shape):
        return torch.empty(shape, dtype=torch.float16, device="meta")

    q, k, bias = half(3, 4, 5, 8), half(3, 4, 6, 8), half(3, 4, 5, 6)
    lse, seed = half(3, 4, 5).float(), half().long()
    x, state, weights = half(5, 3, 4), half(1, 3, 6), [half(24, 4), half(24, 6), half(24), half(24)]
    fp8 = torch.float8_e4m3fn
    saved = q, q, k, k
    calls = [
        (aten._scaled_dot_product_flash_attention.default, q, k, k),
        (aten._scaled_dot_product_flash_attention.default, q, k[:, :2], k[:, :2]),
        (
            aten._scaled_dot_product_flash_attention_backward.default,
            *(*saved, q, lse, None, None, 5, 6, 0.0, False, half(2).long(), seed),
        ),
        (aten._scaled_dot_product_efficient_attention.default, q, k, k, bias, True),
        (aten._scaled_dot_product_efficient_attention.default, q, k, k, None, False),
        (
            aten._scaled_dot_product_efficient_attention_backward.default,
            *(*saved, bias, q, lse, seed, seed, 0.0, [True] * 4),
        ),
        (
            aten._scaled_dot_product_efficient_attention_backward.default,
            *(*saved, None, q, lse, seed, seed, 0.0, [True, True, True, False]),
        ),
        (aten._scaled_dot_product_cudnn_attention.default, q, k, k, bias[:, :1], True),
        (
            aten._scaled_dot_product_cudnn_attention_backward.default,
            *(*saved, q, lse[..., None], seed, seed, bias[:1], None, None, 5, 6, 0.0, False),
        ),
        (aten.mm.dtype, half(3, 4), half(4, 5), torch.float32),
        (aten.bmm.dtype, half(2, 3, 4), half(2, 4, 5), torch.float32),
        (aten.addmm.dtype, half(5), half(3, 4), half(4, 5), torch.float32),
        (
            aten._scaled_mm.default,
            half(3, 16).to(fp8),
            half(32, 16).to(fp8).T,
            half().float(),
            half().float(),
        ),
        (aten._masked_scale.default, q, q.bool(), 2.0),
        (aten._fused_rms_norm.default, q, [8], half(8), None),
        (aten._fused_rms_norm_backward.default, q, q, [8], lse[..., None], half(8), [True, True]),
        (aten._thnn_fused_lstm_cell.default, half(3, 8), half(3, 8), half(3, 2), half(8), half(8)),
        (
            aten._thnn_fused_lstm_cell_backward_impl.default,
            *(half(3, 2), None, half(3, 2), half(3, 2), half(3, 8), True),
        ),
        (
            aten._cudnn_rnn.default,
            *(x, weights, 4, half(288), state, state, 2, 6, 0, 1, False, 0.0, False, False, [], None),
        ),
    ]
    return [Call.of(*call) for call in calls]

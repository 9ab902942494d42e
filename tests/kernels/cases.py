"""Inputs for each kernel and what it must give in float64, shared by the emulated tests and the GPU tests."""

import math
from collections.abc import Callable
from typing import NamedTuple

import globalmode_kernels as gk
import pytest
import torch
from torch.utils._pytree import tree_map_only

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
COEFFICIENTS = torch.tensor([1.25, -0.75, 1.5, 0.875, 0.125, 0.375, 0.0])
NOISY = torch.tensor([1.25, -0.75, math.inf, 0.875, 0.125, 0.375, 0.5])


def added(x, scalar):
    return x + scalar


def gated(x):
    value, gate = x.tensor_split(2, dim=-1)
    return value * gate * (1 + torch.erf(gate / math.sqrt(2))) / 2


def per_channel(values, x):
    return 0 if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def normed(x, groups, weight=None, bias=None, eps=1e-5, conv_bias=None, embedding=None):
    x = x + per_channel(conv_bias, x) + (0 if embedding is None else embedding)
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    centred = grouped - grouped.mean(2, keepdim=True)
    y = (centred / (centred.square().mean(2, keepdim=True) + eps).sqrt()).reshape(x.shape)
    y = (y if weight is None else y * per_channel(weight, x)) + per_channel(bias, x)
    return y * torch.sigmoid(y)


def stepped(sample, uncond, cond, scale, coefficients, noise=None):
    a, b, clip, c, d, e, f = coefficients.tolist()
    prediction = (1 - scale) * uncond + scale * cond
    result = c * (a * sample + b * prediction).clamp(-clip, clip) + d * sample + e * prediction
    return result if noise is None else result + f * noise


def headed(q, k, v, heads, head_major=False):
    split = [t.reshape(*t.shape[:2], heads, t.shape[2] // heads) for t in (q, k, v)]
    return tuple(t.permute(1, 2, 0, 3) if head_major else t for t in split)


def qkv(q, k, v, heads, head_major=False):
    return gk.fused_qkv_reshape(q, k, v, heads, head_major=head_major)


def shifted_norm(x, groups, weight, bias, eps, conv_bias, embedding):
    return gk.group_norm_silu(x, groups, weight, bias, eps, conv_bias=conv_bias, embedding=embedding)


def summed(x, residual, bias=None, residual_bias=None, scale=1.0):
    return (x + per_channel(bias, x) + residual + per_channel(residual_bias, x)) * scale


def layer_normed(x, scale=None, shift=None, weight=None, bias=None, eps=1e-5, plus_one=True):
    centred = x - x.mean(-1, keepdim=True)
    y = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y * (1 if scale is None else scale + plus_one) + (0 if shift is None else shift)


def layer_norm(x, scale=None, shift=None, weight=None, bias=None, eps=1e-5, plus_one=True):
    return gk.modulated_layer_norm(x, scale, shift, weight, bias, eps, plus_one=plus_one)


def with_gelu(first, x, approximate="none"):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    share = inner.tanh() if approximate == "tanh" else torch.erf(x / math.sqrt(2))
    return torch.cat([first, x * (1 + share) / 2], -1)


def prepared(q, k=None, v=None, weights=(), appended=(), appended_weights=(), rotary=None, per_pair=False):
    def rms(x, weight):
        rows = x if weight is None or len(weight) == x.shape[3] else x.flatten(2)
        unit = rows / (rows.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        return x if weight is None else (unit * weight).reshape(x.shape)

    def nth(values, at):
        return values[at] if at < len(values) else None

    results = []
    for at, x in enumerate(x for x in (q, k, v) if x is not None):
        x = rms(x, nth(weights, at))
        if nth(appended, at) is not None:
            x = torch.cat([x, rms(appended[at], nth(appended_weights, at))], 1)
        if rotary is not None and at < 2:
            cos, sin = (table.reshape(x.shape[1], 1, x.shape[3]) for table in rotary)
            if per_pair:
                cos, sin = cos[..., 0::2].repeat_interleave(2, -1), sin[..., 1::2].repeat_interleave(2, -1)
            x = x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(3) * sin
        results.append(x)
    return tuple(results)


def prepare(q, k=None, v=None, weights=(), appended=(), appended_weights=(), rotary=None, per_pair=False):
    runs = {"weights": weights, "appended": appended, "appended_weights": appended_weights}
    return gk.prepare_qkv(q, k, v, **runs, rotary=rotary, per_pair=per_pair)


EXPECTED = {
    shifted_norm: normed,
    gk.biased_residual: summed,
    gk.gated_residual: lambda x, y, gate: x + gate * y,
    gk.cat_gelu: with_gelu,
    layer_norm: layer_normed,
    prepare: prepared,
    gk.host_scalar_add: added,
    gk.geglu: gated,
    gk.group_norm_silu: normed,
    gk.guided_step: stepped,
    qkv: headed,
}


class Case(NamedTuple):
    """`make` builds the arguments from a function that draws tensors. `is_wide` is whether 16-byte packs
    can be used, or None where nothing is launched."""

    function: Callable
    make: Callable
    is_wide: bool | None


def shifted(draw, *shape):
    """A contiguous tensor that starts one element off a 16-byte boundary."""
    return draw(math.prod(shape) + 1)[1:].view(shape)


def last(x):
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def norm(draw, x, groups):
    return x, groups, draw(x.shape[1]), draw(x.shape[1]), 1e-6


def ramp(x):
    """Chunks of a group then have different means, which joining their moments must account for."""
    return x + torch.linspace(-3, 5, x.shape[2], device=x.device, dtype=x.dtype)[:, None]


def biased(draw, x, groups, samples=None):
    return *norm(draw, x, groups), draw(x.shape[1]), draw(samples or len(x), x.shape[1], *[1] * (x.ndim - 2))


def joint(draw, heads, head_dim, text=3, image=10, batch=2):
    """As in Flux: text and image tokens, from fused projections, with four norms and float32 tables."""
    first, second = (draw(batch, n, 3, heads, head_dim).unbind(2) for n in (text, image))
    tables = draw(2, text + image, head_dim).float().unbind()
    return *first, draw(2, head_dim).unbind(), second, draw(2, head_dim).unbind(), tables


def video(draw, heads, head_dim):
    """As in Wan: a norm across the heads, and one angle for each pair."""
    tables = draw(2, 1, 5, 1, head_dim).unbind()
    return *draw(2, 2, 5, heads, head_dim), None, draw(2, heads * head_dim).unbind(), (), (), tables, True


def _table(function, **cases):
    return [
        pytest.param(Case(function, *case), id=f"{function.__name__}-{name}") for name, case in cases.items()
    ]


CASES = [
    *_table(
        gk.host_scalar_add,
        latents=(lambda draw: (draw(2, 4, 64, 64), torch.tensor(0.75)), True),
        leftover=(lambda draw: (draw(4099), -2.5), True),
        one=(lambda draw: (draw(), torch.tensor([3])), True),
        misaligned=(lambda draw: (shifted(draw, 33, 16), 1.5), False),
        strided=(lambda draw: (draw(9, 14).T[::2], 1.5), True),
        empty=(lambda draw: (draw(0, 3), 1.5), None),
    ),
    *_table(
        gk.geglu,
        mid_block=(lambda draw: (draw(2, 64, 10240) * 2,), True),
        odd=(lambda draw: (draw(3, 5, 14),), False),
        one_row=(lambda draw: (draw(2),), False),
        padded_rows=(lambda draw: (draw(37, 48)[:, 8:40],), True),
        odd_row_stride=(lambda draw: (draw(37, 35)[:, :32],), False),
        transposed=(lambda draw: (draw(32, 5, 3).permute(2, 1, 0),), True),
        expanded=(lambda draw: (draw(1, 32).expand(7, 32),), True),
        misaligned=(lambda draw: (shifted(draw, 9, 32),), False),
        no_rows=(lambda draw: (draw(0, 8),), None),
        no_columns=(lambda draw: (draw(3, 0),), None),
    ),
    *_table(
        gk.group_norm_silu,
        mid_block=(lambda draw: norm(draw, draw(2, 1280, 8, 8), 32), True),
        mid_block_last=(lambda draw: norm(draw, last(draw(2, 1280, 8, 8)), 32), True),
        chunked=(lambda draw: norm(draw, ramp(draw(2, 6, 100, 104)), 3), True),
        chunked_last=(lambda draw: norm(draw, last(ramp(draw(2, 40, 50, 13))), 4), True),
        more_chunks_than_threads=(lambda draw: norm(draw, ramp(draw(1, 3, 213, 213)), 1), False),
        odd=(lambda draw: norm(draw, draw(3, 15, 7, 5), 5), False),
        odd_last=(lambda draw: norm(draw, last(draw(3, 15, 7, 5)), 5), False),
        wide_group_last=(lambda draw: norm(draw, last(draw(2, 600, 2, 3)), 1), True),
        two_channels_last=(lambda draw: norm(draw, last(draw(2, 2, 40, 30)), 2), False),
        video_last=(lambda draw: norm(draw, last(draw(2, 16, 3, 4, 5)), 4), True),
        no_pixels=(lambda draw: norm(draw, draw(5, 12), 2), False),
        one_element_groups=(lambda draw: (draw(2, 4, 1), 4, draw(4), draw(4), 0.5), False),
        no_affine=(lambda draw: (draw(2, 8, 16), 2), True),
        no_affine_last=(lambda draw: (last(draw(2, 8, 4, 4)), 2), True),
        bias_only=(lambda draw: (draw(2, 8, 16), 2, None, draw(8)), True),
        float_weights=(lambda draw: (draw(2, 8, 16), 2, draw(8).float(), draw(8).float()), True),
        mixed_strided_weights=(lambda draw: (draw(2, 8, 16), 2, draw(16)[::2], draw(8).float()), True),
        strided=(lambda draw: norm(draw, draw(2, 8, 12, 8)[:, :, ::2], 4), True),
        misaligned=(lambda draw: norm(draw, shifted(draw, 2, 8, 4, 4), 2), False),
        misaligned_last=(lambda draw: norm(draw, shifted(draw, 2, 4, 4, 8).permute(0, 3, 1, 2), 2), False),
        no_rows=(lambda draw: norm(draw, draw(0, 8, 4, 4), 2), None),
        no_area=(lambda draw: norm(draw, draw(2, 8, 0, 4), 2), None),
    ),
    *_table(
        shifted_norm,
        small=(lambda draw: biased(draw, draw(2, 16, 8, 8), 4), True),
        chunked=(lambda draw: biased(draw, ramp(draw(2, 6, 64, 104)), 2), True),
        many_channels_per_step=(lambda draw: biased(draw, draw(1, 900, 5, 1), 1), False),
        one_embedding=(lambda draw: biased(draw, draw(3, 6, 5), 2, samples=1), False),
        last=(lambda draw: biased(draw, last(draw(2, 40, 5, 13)), 4), True),
        float_bias=(lambda draw: (*norm(draw, draw(2, 8, 16), 2), draw(8).float(), None), True),
        strided=(lambda draw: (*norm(draw, draw(2, 8, 16), 2), None, draw(2, 16, 1)[:, 8:].float()), True),
    ),
    *_table(
        gk.biased_residual,
        both=(lambda draw: (draw(2, 5, 8, 9), draw(2, 5, 8, 9), draw(5), draw(5).float(), 0.7), True),
        last=(lambda draw: (last(draw(2, 16, 3, 5)), draw(2, 16, 3, 5), draw(16).float(), draw(16)), True),
        residual_last=(lambda draw: (draw(2, 6, 4, 2), last(draw(2, 6, 4, 2)), None, draw(12)[::2]), True),
        misaligned_bias=(lambda draw: (*map(last, draw(2, 2, 8, 3, 3)), shifted(draw, 8)), False),
        odd=(lambda draw: (draw(3, 4, 7), draw(3, 4, 7), draw(4), None, 2), False),
        no_pixels=(lambda draw: (draw(3, 8), draw(3, 8), draw(8)), True),
        empty=(lambda draw: (draw(0, 4, 7), draw(0, 4, 7), draw(4)), None),
    ),
    *_table(
        gk.gated_residual,
        chunk=(lambda draw: (draw(2, 9, 1536), draw(2, 9, 1536), draw(2, 1, 3072)[..., 1536:]), True),
        per_token=(lambda draw: (draw(2, 70, 16), draw(2, 80, 16)[:, 10:], draw(2, 70, 16).float()), True),
        transposed=(lambda draw: (draw(2, 16, 5).mT, draw(2, 5, 16), draw(1, 1, 16)), True),
        odd=(lambda draw: (draw(3, 5, 7), draw(3, 5, 7), draw(1, 5, 7)), False),
        misaligned_gate=(lambda draw: (draw(3, 5, 8), draw(3, 5, 8), shifted(draw, 3, 1, 8)), False),
        empty=(lambda draw: (draw(2, 0, 8), draw(2, 0, 8), draw(2, 1, 8)), None),
    ),
    *_table(
        gk.cat_gelu,
        tanh=(lambda draw: (draw(1, 3, 3072), draw(1, 3, 12288) * 3, "tanh"), True),
        exact=(lambda draw: (draw(2, 9, 16)[:, 2:], draw(2, 7, 64)[..., 32:] * 3), True),
        odd=(lambda draw: (draw(2, 5, 3), draw(2, 8, 5).mT, "tanh"), False),
        nothing_first=(lambda draw: (draw(2, 5, 0), draw(2, 5, 8)), True),
        empty=(lambda draw: (draw(0, 5, 8), draw(0, 5, 8)), None),
    ),
    *_table(
        layer_norm,
        chunks=(lambda draw: (draw(2, 3, 3072) + 2, *draw(2, 1, 6144).chunk(2, -1)), True),
        wider_than_a_block=(lambda draw: (draw(1, 2, 9000), *draw(2, 1, 2, 9000).float()), True),
        affine=(lambda draw: (draw(2, 37, 64), None, None, draw(64), draw(64).float(), 0.1), True),
        everything=(lambda draw: (draw(2, 9, 21), *draw(2, 2, 9, 21), *draw(2, 21), 1e-6, False), False),
        transposed=(lambda draw: (draw(2, 32, 5).mT, draw(1, 1, 32)), True),
        misaligned=(lambda draw: (draw(2, 5, 32), None, shifted(draw, 2, 1, 32)), False),
        empty=(lambda draw: (draw(2, 0, 8), draw(2, 1, 8)), None),
    ),
    *_table(
        prepare,
        joint=(lambda draw: joint(draw, 3, 128), True),
        joint_narrow=(lambda draw: joint(draw, 3, 6), False),
        no_text=(lambda draw: joint(draw, 2, 16, text=0), True),
        across_heads=(lambda draw: video(draw, 12, 128), True),
        across_heads_narrow=(lambda draw: video(draw, 3, 6), False),
        cross=(lambda draw: (draw(2, 9, 2, 16), *draw(2, 2, 4, 2, 16), (draw(32), draw(16).float())), True),
        grouped=(lambda draw: (draw(2, 5, 4, 8), *draw(2, 2, 5, 1, 8), (), (), (), [*draw(2, 5, 8)]), True),
        only_joined=(lambda draw: (*draw(3, 2, 2, 5, 8).transpose(2, 3), (), [*draw(3, 2, 3, 2, 8)]), True),
        one_norm=(lambda draw: (draw(2, 3, 2, 5), None, None, (), [draw(2, 4, 2, 5)], [draw(5)]), False),
        empty=(lambda draw: joint(draw, 2, 8, batch=0), None),
    ),
    *_table(
        gk.guided_step,
        latents=(lambda draw: (draw(2, 4, 64, 64), *draw(4, 4, 64, 64).chunk(2), 7.5, COEFFICIENTS), True),
        noise=(lambda draw: (draw(1003), draw(1003), draw(1003), torch.tensor(2.0), NOISY, draw(1003)), True),
        misaligned=(lambda draw: (draw(1, 3, 5), *draw(2, 3, 5).chunk(2), 3, COEFFICIENTS), False),
        misaligned_noise=(lambda draw: (*draw(3, 32), 3, NOISY, shifted(draw, 32)), False),
        strided=(lambda draw: (draw(2, 4, 3, 3), *last(draw(4, 4, 3, 3)).chunk(2), 3, COEFFICIENTS), True),
        empty=(lambda draw: (*draw(3, 0, 4), 3, COEFFICIENTS), None),
    ),
    *_table(
        qkv,
        clip=(lambda draw: (*draw(77, 2, 3 * 768).chunk(3, -1), 12), True),
        head_major=(lambda draw: (*draw(256, 2, 3 * 320).chunk(3, -1), 8, True), True),
        separate_head_major=(lambda draw: (draw(7, 3, 32), draw(7, 3, 32), draw(7, 3, 32), 4, True), True),
        batch_first=(lambda draw: (draw(3, 7, 32).transpose(0, 1), *draw(7, 3, 64).chunk(2, -1), 2), True),
        expanded=(lambda draw: (draw(7, 3, 32), *draw(7, 1, 64).expand(7, 3, 64).chunk(2, -1), 2), True),
        interleaved=(lambda draw: (*draw(7, 3, 32, 3).unbind(-1), 2), False),
        odd=(lambda draw: (*draw(5, 3, 45).chunk(3, -1), 3, True), False),
        misaligned=(lambda draw: (*shifted(draw, 5, 3, 96).chunk(3, -1), 2), False),
        views=(lambda draw: (*draw(3, 5, 2, 32), 4), None),
        empty=(lambda draw: (*draw(5, 0, 96).chunk(3, -1), 2, True), None),
    ),
]

# The largest activations of Stable Diffusion 1.5's UNet at 512 x 512 pixels.
LARGE_CASES = [
    *_table(gk.geglu, first_block=(lambda draw: (draw(1, 4096, 2560),), True)),
    *_table(
        gk.group_norm_silu,
        first_block=(lambda draw: norm(draw, ramp(draw(2, 320, 64, 64)), 32), True),
        first_block_last=(lambda draw: norm(draw, last(ramp(draw(2, 320, 64, 64))), 32), True),
    ),
    *_table(qkv, first_block=(lambda draw: (*draw(4096, 2, 960).chunk(3, -1), 8, True), True)),
]


def arguments(case, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(7)
    return case.make(lambda *shape: torch.randn(shape, generator=generator).to(dtype).to(device))


def expected_of(case, args):
    return EXPECTED[case.function](*tree_map_only(torch.Tensor, lambda x: x.cpu().double(), args))


def results(value):
    return value if isinstance(value, tuple) else (value,)


def assert_rounded_once(got, expected, dtype):
    """Within half a unit in the last place of the dtype, plus what float32 arithmetic loses."""
    for one, exact in zip(results(got), results(expected), strict=True):
        assert one.dtype == dtype
        rtol = torch.finfo(dtype).eps / 2 + 4e-6
        torch.testing.assert_close(one.cpu().double(), exact.reshape(one.shape), rtol=rtol, atol=5e-6)


def assert_laid_out(case, args, got):
    x = args[0]
    keeps_layout = case.function in (gk.group_norm_silu, shifted_norm, gk.biased_residual)
    is_last = keeps_layout and x.ndim > 3 and x.movedim(1, -1).is_contiguous()
    for one in results(got):
        assert one.device == x.device
        assert (one.movedim(1, -1) if is_last else one).is_contiguous()
    if case.function in (gk.host_scalar_add, gk.group_norm_silu, gk.guided_step):
        assert got.shape == x.shape
    else:
        assert [one.shape for one in results(got)] == [one.shape for one in results(expected_of(case, args))]

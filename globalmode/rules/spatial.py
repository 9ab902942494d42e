"""Pooling, resampling and padding: each plane on its own, so samples and channels may be split."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from globalmode.rules.factors import aligned, names, only, resized, tensors, wanted
from globalmode.rules.rule import UNSPLIT, Rule
from globalmode.rules.table import declare, rule_for


def _planes(ops: str, ndim: int, *, results: int = 1) -> None:
    """Ops on the last `ndim` dimensions of operands whose other dimensions match."""

    @rule_for(ops)
    def planes(*args: Any) -> Rule:
        return aligned(*tensors(*args), unsplit=range(-ndim, 0), results=results)


for n in (1, 2, 3):
    _planes(f"reflection_pad{n}d reflection_pad{n}d_backward", n)
    _planes(f"replication_pad{n}d replication_pad{n}d_backward", n)
    _planes(f"upsample_nearest{n}d.default _upsample_nearest_exact{n}d.default", n)

for n in (2, 3):
    _planes(f"max_pool{n}d_with_indices adaptive_max_pool{n}d", n, results=2)
    _planes(f"max_pool{n}d_with_indices_backward adaptive_max_pool{n}d_backward", n)
    _planes(f"avg_pool{n}d avg_pool{n}d_backward _adaptive_avg_pool{n}d _adaptive_avg_pool{n}d_backward", n)
    _planes(f"max_unpool{n}d fractional_max_pool{n}d_backward", n)

_planes("upsample_linear1d.default", 1)
_planes("upsample_bilinear2d.default upsample_bicubic2d.default", 2)
_planes("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default _upsample_lanczos2d_aa.default", 2)
_planes("upsample_trilinear3d.default", 3)


@rule_for(
    *(f"upsample_nearest{n}d_backward _upsample_nearest_exact{n}d_backward" for n in (1, 2, 3)),
    "upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward",
    "upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward",
    "_upsample_lanczos2d_aa_backward",
)
def upsample_backward(grad: Tensor, output_size: Any, input_size: Sequence[int], *_: Any) -> Rule:
    dims = names(grad.ndim, unsplit=range(2, grad.ndim))
    return Rule(([dims], [dims]), resize=resized("input_size", input_size, dims))


@rule_for("fractional_max_pool2d fractional_max_pool3d")
def fractional_pool(x: Tensor, kernel: Sequence[int], size: Any, samples: Tensor) -> Rule | None:
    if x.ndim != len(kernel) + 2 or samples.shape[:2] != x.shape[:2]:
        return None
    dims = names(x.ndim, unsplit=range(2, x.ndim))
    return Rule(([dims, [*dims[:2], UNSPLIT]], [dims, dims]))


declare("im2col", "... _ _ _ -> ... _ _")
declare("col2im", "... _ _ -> ... _ _ _")

declare("grid_sampler_2d", "n c _ _, n h w _ -> n c h w")
declare("grid_sampler_3d", "n c _ _ _, n d h w _ -> n c d h w")


@rule_for("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Rule:
    samples = only(x.ndim, 0, "n")
    # The grid's gradient is computed whether it is asked for or not.
    return Rule(([samples] * 3, wanted([samples] * 2, [settings[-1][0], True])))


@rule_for("affine_grid_generator")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Rule:
    dims = only(len(size), 0, "n")
    return Rule((["n__"], [dims]), resize=resized("size", size, dims))

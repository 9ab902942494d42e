"""The gated activation of diffusers' feed-forwards."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu

from globalmode_kernels.ops.checks import check_floats, widened
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import BLOCK, Entry, Source, blocks_for, pack_width

SOURCE = Source("geglu", packed=("geglu",))


def geglu(x: torch.Tensor) -> torch.Tensor:
    """The first half of the last dimension, times the exact GELU of the second half.

    >>> geglu(torch.tensor([2.0, 3.0, 10.0, 0.0]))
    tensor([20.,  0.])
    """
    result: torch.Tensor = KERNEL(x)
    return result


def _check(x: torch.Tensor) -> None:
    check_floats("geglu", "x", x)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"geglu() halves the last dimension, which must be even, but x is {list(x.shape)}.")


def reference(x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    wide = widened(x)
    return (wide[..., :half] * gelu(wide[..., half:])).to(x.dtype).contiguous()


def _fake(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _launch(plan: Plan, x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    out = plan.empty((*x.shape[:-1], half))
    if count := out.numel():
        if (row_stride := _row_stride(x)) is None:
            x, row_stride = plan.copied(x), 2 * half
        width = pack_width((x, out), half, row_stride)
        entry = Entry(SOURCE, "geglu", x.dtype, width)
        plan.launch(entry, blocks_for(count, width), (BLOCK, 1), (x, out), count // half, half, row_stride)
    return out


def _row_stride(x: torch.Tensor) -> int | None:
    """The step from each row to the next, if there is one step and the rows have no gaps."""
    try:
        rows = x.view(-1, x.shape[-1])
    except RuntimeError:
        return None
    return rows.stride(0) if rows.stride(1) == 1 else None


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield (draw(3, 17, 160),)
    yield (draw(40, 31)[:, 1:],)


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule="... _ -> ... _",
    samples=_samples,
)

"""Splitting queries, keys and values into heads, in one launch instead of three copies."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from globalmode import Rule
from globalmode_kernels.ops.checks import FLOATS, are_mixed_by_autocast, check_alike, check_divides
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import BLOCK, Entry, Source, blocks_for, pack_width

SOURCE = Source("fused_qkv_reshape", packed=("fused_qkv_reshape",), dtypes=FLOATS)
Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Four = tuple[int, int, int, int]


def fused_qkv_reshape(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, num_heads: int, *, head_major: bool = False
) -> Three:
    """Three `[seq, batch, hidden]` tensors as three contiguous `[seq, batch, heads, head_dim]`.

    With `head_major` they are `[batch, heads, seq, head_dim]`, as attention takes them. The inputs may
    have any strides. Where views of all three are contiguous, those are returned and nothing is copied.

    >>> q, k, v = torch.zeros(5, 2, 3 * 8).chunk(3, dim=-1)
    >>> fused_qkv_reshape(q, k, v, 2, head_major=True)[0].shape
    torch.Size([2, 2, 5, 4])
    """
    if are_mixed_by_autocast(q, k, v):  # the kernel takes one dtype, and each result keeps its own
        _check(q, k, v, num_heads, head_major, may_mix=True)
        return reference(q, k, v, int(num_heads), bool(head_major))
    if type(num_heads) is not int or type(head_major) is not bool:
        _check(q, k, v, num_heads, head_major)
        num_heads, head_major = int(num_heads), bool(head_major)
    if _is_view(q, num_heads, head_major) and all(_is_view(x, num_heads, head_major) for x in (k, v)):
        _check(q, k, v, num_heads, head_major)
        return (
            _view(q, num_heads, head_major),
            _view(k, num_heads, head_major),
            _view(v, num_heads, head_major),
        )
    result: Three = KERNEL(q, k, v, num_heads, head_major)
    return result


def _check(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, num_heads: int, head_major: bool, may_mix: bool = False
) -> None:
    check_alike("fused_qkv_reshape", may_mix, q=q, k=k, v=v)
    if isinstance(head_major, (str, list, tuple)):
        raise TypeError(f"fused_qkv_reshape() takes True or False for head_major, not {head_major!r}.")
    if q.ndim != 3:
        raise ValueError(f"fused_qkv_reshape() takes [seq, batch, hidden] tensors, but q is {list(q.shape)}.")
    check_divides("fused_qkv_reshape", "num_heads", num_heads, "the hidden size", q.shape[2])


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, num_heads: int, head_major: bool) -> Three:
    q, k, v = (
        _view(t, num_heads, head_major).clone(memory_format=torch.contiguous_format) for t in (q, k, v)
    )
    return q, k, v


def _view(x: torch.Tensor, num_heads: int, head_major: bool) -> torch.Tensor:
    x = x.view(_shape(x.shape, num_heads, False))
    return x.permute(1, 2, 0, 3) if head_major else x


def _shape(shape: Sequence[int], num_heads: int, head_major: bool) -> Four:
    seq, batch, hidden = shape
    head_dim = hidden // num_heads
    return (batch, num_heads, seq, head_dim) if head_major else (seq, batch, num_heads, head_dim)


def _strides(strides: Sequence[int], head_dim: int, head_major: bool) -> Four:
    """The strides of `_view`, without the time it takes to make one."""
    seq, batch, element = strides
    head = head_dim * element
    return (batch, head, seq, element) if head_major else (seq, batch, head, element)


def _is_view(x: torch.Tensor, num_heads: int, head_major: bool) -> bool:
    """Whether `_view` is contiguous. The arguments have not been checked yet."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        return False
    if x.ndim != 3 or num_heads < 1:
        return False
    if not head_major:
        return x.is_contiguous()
    shape, expected = _shape(x.shape, num_heads, True), 1
    for size, stride in zip(shape[::-1], _strides(x.stride(), shape[3], True)[::-1]):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, num_heads: int, head_major: bool) -> Three:
    out = q.new_empty(_shape(q.shape, num_heads, head_major))
    return out, torch.empty_like(out), torch.empty_like(out)


def _launch(
    plan: Plan, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, num_heads: int, head_major: bool
) -> Three:
    shape = _shape(q.shape, num_heads, head_major)
    first = plan.empty(shape)
    outs = first, plan.empty_like(first), plan.empty_like(first)
    if count := q.numel():
        tensors = (q, k, v, *outs)
        sizes, step = _geometry(q.shape, (q.stride(), k.stride(), v.stride()), num_heads, head_major)
        width = pack_width(tensors, step)
        entry = Entry(SOURCE, "fused_qkv_reshape", q.dtype, width)
        plan.launch(entry, blocks_for(count, width), (BLOCK, 1), tensors, count, *sizes)
    return outs


def _geometry(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], num_heads: int, head_major: bool
) -> tuple[tuple[int, ...], int]:
    """The kernel's sizes and strides, and the longest run of neighbours that divides them all."""
    _, *sizes = _shape(shape, num_heads, head_major)
    q, k, v = (_strides(each, sizes[2], head_major) for each in strides)
    step = math.gcd(sizes[2], *q[:3], *k[:3], *v[:3]) if q[3] == k[3] == v[3] == 1 else 1
    return (*sizes, *q, *k, *v), step


def _rule(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, num_heads: int, head_major: bool) -> Rule:
    result = "b _ s _" if head_major else "s b _ _"
    return Rule(f"s b _, s b _, s b _ -> {result}, {result}, {result}", linear=[(0, 1, 2)])


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield *draw(19, 3, 3 * 48).chunk(3, dim=-1), 3, True
    yield *draw(19, 3, 3 * 15).chunk(3, dim=-1), 3, False


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Three) -> None:
    ctx.head_major = inputs[4]


def _backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *((grad.permute(2, 0, 1, 3) if ctx.head_major else grad).flatten(2) for grad in grads), None, None


KERNEL = Kernel(
    SOURCE, check=_check, reference=reference, launch=_launch, fake=_fake, rule=_rule, samples=_samples
)
KERNEL.op.register_autograd(_backward, setup_context=_setup_context)

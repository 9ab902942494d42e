"""The smallest op with a host input."""

from collections.abc import Iterator
from typing import Any

import torch

from globalmode_kernels.ops.checks import check_floats, check_host_scalar, check_readable, widened
from globalmode_kernels.runtime.kernel import Draw, Kernel
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import BLOCK, Entry, Source, blocks_for, pack_width

SOURCE = Source("host_scalar_add", packed=("host_scalar_add",))


def host_scalar_add(x: torch.Tensor, scalar: torch.Tensor | float) -> torch.Tensor:
    """`x + scalar`, where the one value of `scalar` is read on the host and passed to the kernel by value.

    >>> host_scalar_add(torch.zeros(2), torch.tensor(1.5))
    tensor([1.5000, 1.5000])
    """
    result: torch.Tensor = KERNEL(x, scalar)
    return result


def _check(x: torch.Tensor, scalar: torch.Tensor | float) -> None:
    check_floats("host_scalar_add", "x", x)
    check_host_scalar("host_scalar_add", "scalar", scalar)
    check_readable("host_scalar_add", "scalar", scalar, x)


def reference(x: torch.Tensor, scalar: torch.Tensor) -> torch.Tensor:
    return (widened(x) + scalar.reshape(())).to(x.dtype).contiguous()


def _fake(x: torch.Tensor, scalar: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


def _read_host(x: torch.Tensor, scalar: torch.Tensor | float) -> tuple[float]:
    return (scalar if isinstance(scalar, float) else float(scalar.item()),)


def _launch(plan: Plan, x: torch.Tensor, scalar: torch.Tensor) -> torch.Tensor:
    x, out = plan.copied(x), plan.empty(x.shape)
    if count := x.numel():
        width = pack_width((x, out))
        entry = Entry(SOURCE, "host_scalar_add", x.dtype, width)
        plan.launch(entry, blocks_for(count, width), (BLOCK, 1), (x, out), count)
    return out


def _samples(draw: Draw) -> Iterator[tuple[Any, ...]]:
    scalar = torch.tensor(1.25, device="cpu")
    yield draw(5003), scalar
    yield draw(700)[1:], scalar


def _setup_context(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.scalar_shape, ctx.scalar_dtype = inputs[1].shape, inputs[1].dtype


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not ctx.needs_input_grad[1]:
        return grad, None
    return grad, widened(grad).sum().cpu().to(ctx.scalar_dtype).reshape(ctx.scalar_shape)


KERNEL = Kernel(
    SOURCE,
    check=_check,
    reference=reference,
    launch=_launch,
    fake=_fake,
    rule="... -> ...",
    samples=_samples,
    host_inputs=("scalar",),
    read_host=_read_host,
)
KERNEL.op.register_autograd(_backward, setup_context=_setup_context)

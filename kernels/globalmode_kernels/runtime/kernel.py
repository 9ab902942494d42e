"""An op that runs a kernel where it can, and its PyTorch reference everywhere else."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from globalmode._torch import is_intercepted
from globalmode.custom_op import CustomOp, op
from globalmode.custom_op.derived import tensors_in
from globalmode.custom_op.patterns import RuleLike
from globalmode_kernels.runtime.drivers import KernelWarning, driver_for
from globalmode_kernels.runtime.program import Driver, Source

Draw = Callable[..., torch.Tensor]
"""Gives a random tensor of a shape, with the dtype and on the device under test."""

KERNELS: dict[str, "Kernel"] = {}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Kernel:
    """Ties a source, its launcher and its reference into the op `globalmode_kernels::<name>`.

    `check`, `fake` and `precondition` take the reference's arguments, and `launch` takes a driver and then
    those. `check` raises for wrong shapes, dtypes and devices; the public function calls it first.
    `precondition` does so for the values of host inputs, which cannot be read while compiling. `samples`
    gives arguments that reach each entry of the source, for the first use on a device to try.
    """

    def __init__(
        self,
        source: Source,
        *,
        check: Callable[..., None],
        reference: Callable[..., Any],
        launch: Callable[..., Any],
        fake: Callable[..., Any],
        rule: RuleLike,
        samples: Callable[[Draw], Iterable[tuple[Any, ...]]],
        host_inputs: tuple[str, ...] = (),
        precondition: Callable[..., None] | None = None,
    ) -> None:
        self.source = source
        self.check = check
        self.reference = reference
        self.launch = launch
        self.samples = samples
        self.precondition = precondition
        self._trusted: dict[tuple[Driver, torch.dtype], bool] = {}
        self.op: CustomOp = op(rule=rule, host_inputs=host_inputs, name=f"globalmode_kernels::{source.name}")(
            reference
        )
        self.op.label = source.name
        self.op.register_fake(fake)
        self.op.register_kernel(None, self._check_and_run)
        KERNELS[source.name] = self

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched(args):
            return self.op(*args)
        # The dispatcher's way through Python takes longer than these kernels do at small batch.
        return self._run(*self.op.prepared(args))

    def _run(self, *args: Any) -> Any:
        if self.precondition is not None:
            self.precondition(*args)
        first = args[0]
        driver = driver_for(first.device)
        if driver is not None and self.is_trusted(driver, first.device, first.dtype):
            return self.launch(driver, *args)
        return self.reference(*args)

    def _check_and_run(self, *args: Any) -> Any:
        """For calls through the dispatcher, which need not have come by way of the public function."""
        self.check(*args)
        return self._run(*args)

    def is_trusted(self, driver: Driver, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the kernel agrees with its reference there. The first call finds out."""
        if (driver, dtype) not in self._trusted:
            # Finding out waits for the device, which a capture forbids. The reference can be captured.
            if dtype not in self.source.dtypes or driver.is_capturing():
                return False
            self._trusted[driver, dtype] = self._passes(driver, device, dtype)
        return self._trusted[driver, dtype]

    def _passes(self, driver: Driver, device: torch.device, dtype: torch.dtype) -> bool:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(dtype).to(device)

        # One rounding to the dtype, and a few to float32 on the way.
        rtol = max(torch.finfo(dtype).eps, 1e-5)
        try:
            for args in self.samples(draw):
                exact = self.reference(
                    *[_exact(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
                )
                for got, expected in zip(tensors_in(self.launch(driver, *args)), tensors_in(exact)):
                    if not torch.allclose(_exact(got), expected, rtol=rtol, atol=2e-5):
                        raise ArithmeticError(
                            f"It is off by up to {(_exact(got) - expected).abs().max():.3g}."
                        )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            warnings.warn(
                f"the {self.source.name} kernel failed its check for {dtype} on {device}, so its PyTorch "
                f"reference runs in its place. Results are right, but slower.\n{error}",
                KernelWarning,
                stacklevel=2,
            )
            return False
        return True


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double()


def _is_watched(args: tuple[Any, ...]) -> bool:
    """Whether autograd, a tensor subclass or a mode needs to see the call as an op."""
    for arg in args:
        if isinstance(arg, torch.Tensor) and (
            type(arg) not in _PLAIN
            or arg.is_meta
            or arg.is_neg()
            or (arg.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return torch.overrides.has_torch_function(args) or is_intercepted()

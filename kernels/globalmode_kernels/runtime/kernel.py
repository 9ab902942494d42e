"""An op that runs a kernel where it can, and its PyTorch reference everywhere else."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

import globalmode as gm
from globalmode._torch.fusion import is_watched
from globalmode._torch.traceable import is_transformed
from globalmode.custom_op.definition import SHORTCUTS
from globalmode_kernels.runtime import drivers
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.plan_cache import PLAIN, PlanCache
from globalmode_kernels.runtime.program import Driver, Source

Draw = Callable[..., torch.Tensor]
"""Gives a random tensor of a shape, with the dtype and on the device under test."""

KERNELS: dict[str, "Kernel"] = {}


class Kernel:
    """Ties a source, its launcher and its reference into the op `globalmode_kernels::<name>`.

    `check`, `fake` and `read_host` take the reference's arguments, and `launch` takes a `Plan` and then
    those. `check` raises for wrong shapes, dtypes and devices. `read_host` gives the values of the host
    inputs, and raises for wrong ones. `samples` gives arguments that reach each entry of the source, for the
    first use on a device to try.
    """

    def __init__(
        self,
        source: Source,
        *,
        check: Callable[..., None],
        reference: Callable[..., Any],
        launch: Callable[..., Any],
        fake: Callable[..., Any],
        rule: str | gm.Rule | Callable[..., gm.Rule],
        samples: Callable[[Draw], Iterable[tuple[Any, ...]]],
        host_inputs: tuple[str, ...] = (),
        read_host: Callable[..., tuple[float, ...]] | None = None,
    ) -> None:
        self.source = source
        self.check = check
        self.reference = reference
        self.samples = samples
        self.plans = PlanCache([reference.__code__.co_varnames.index(name) for name in host_inputs])
        self._launcher = launch
        self._read_host = read_host
        self._trusted: dict[tuple[Driver, torch.dtype], bool] = {}
        name = f"globalmode_kernels::{source.name}"
        reference.__name__ = source.name  # which the op's errors give
        self.op = gm.op(rule=rule, host_inputs=host_inputs, name=name, fixed_dtypes=True)(reference)
        self.op.register_fake(fake)
        self.op.register_kernel(None, self._below_dispatcher)
        KERNELS[source.name] = SHORTCUTS[self.op.overload] = self

    def __call__(self, *args: Any) -> Any:
        return self.call(args, False)

    def call(self, args: tuple[Any, ...], or_none: bool) -> Any:
        """With `or_none`, arguments that `check` refuses give None instead of its error."""
        # The dispatcher's way through Python takes longer than these kernels do at small batch.
        is_seen = is_compiling() or is_watched()
        if not is_seen:
            plan = self.plans.find(args)
            if type(plan) is Plan and drivers.DRIVERS.get(plan.device) is plan.driver:
                if self._read_host is None:
                    return plan.replay(args)
                self.op.refuse_capture(args[:1])
                return plan.replay(args, self._read_host(*args))
            if plan is False and or_none:
                return None
        if not or_none:
            self.check(*args)
        elif not self.takes(args):
            if not is_seen:
                self.plans.keep(args, False)
            return None
        if is_transformed():  # torch.func and forward-mode derivatives follow the reference's own ops
            return self.reference(*self.op.on_host(args))
        if is_seen or _needs_dispatcher(args):
            return self.op(*args)
        return self._run(args, self.op.prepared(args))

    def takes(self, args: tuple[Any, ...]) -> bool:
        """Whether `check` passes, for tensors whose classes know these ops."""
        if any(map(_is_foreign, args)):
            return False
        try:
            self.check(*args)
        except (TypeError, ValueError):
            return False
        return True

    def _below_dispatcher(self, *args: Any) -> Any:
        """Such a call need not have come by way of the public function, and so may be unchecked."""
        plan = self.plans.find(args)
        if type(plan) is Plan and drivers.DRIVERS.get(plan.device) is plan.driver:
            return plan.replay(args, self._host_values(args))
        self.check(*args)
        return self._run(args, args)

    def _host_values(self, args: Sequence[Any]) -> tuple[float, ...]:
        return () if self._read_host is None else self._read_host(*args)

    def _run(self, given: tuple[Any, ...], args: Sequence[Any]) -> Any:
        """`args` are those that were `given`, with the host inputs as CPU tensors."""
        driver = drivers.driver_for(args[0].device)
        if driver is not None and self.is_trusted(driver, args[0].device, args[0].dtype):
            return self.launch(driver, *args, keep_for=given)
        self._host_values(args)
        return self.reference(*args)

    def launch(self, driver: Driver, *args: Any, keep_for: tuple[Any, ...] | None = None) -> Any:
        """Run the launcher, and keep its plan for later calls with such arguments."""
        plan = Plan(driver, args, self._host_values(args))
        result = self._launcher(plan, *args)
        plan.finish(result)
        if keep_for is not None:
            self.plans.keep(keep_for, plan)
        return result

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
                for got, expected in zip(_listed(self.launch(driver, *args)), _listed(exact)):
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
                drivers.KernelWarning,
                stacklevel=2,
            )
            return False
        return True


def _listed(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double()


def _is_foreign(arg: Any) -> bool:
    """Whether this is a tensor of a subclass that cannot know these ops, such as a quantised weight."""
    return type(arg) not in PLAIN and isinstance(arg, torch.Tensor) and not isinstance(arg, gm.GlobalTensor)


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether autograd or a tensor subclass needs to see the call as an op."""
    has_grad = torch.is_grad_enabled()
    return any(
        type(arg) not in PLAIN or arg.is_meta or arg.is_neg() or (has_grad and arg.requires_grad)
        for arg in args
        if isinstance(arg, torch.Tensor)
    )

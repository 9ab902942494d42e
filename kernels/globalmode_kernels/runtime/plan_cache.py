"""Finding the plan for a call, without a Python step for each property of each tensor.

Two calls share a plan if they agree on the types of their arguments, on those that are constants, on whether
gradients are on, and on each tensor's shape, strides, dtype, device, `requires_grad`, alignment and
lazy negation.
"""

from collections.abc import Callable, Collection, Hashable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from globalmode._torch.fusion import tensor_guard
from globalmode._torch.storages import address
from globalmode_kernels.runtime.plan import Plan
from globalmode_kernels.runtime.program import PACK_BYTES

PLAIN = (Tensor, torch.nn.Parameter)
_CONSTANTS = (int, float, bool, str, type(None))
_MOST_PLANS, _MOST_ALIKE = 1024, 8

Getter = Callable[[tuple[Any, ...]], Any]
Candidates = list[tuple[Callable[..., bool], Plan | bool]]
"""Plans that have one key, the latest first, each behind a test of its tensors."""


def _getter(positions: list[int]) -> Getter:
    """It gives a tuple, as `itemgetter` does only for several positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _key(tensors: tuple[Tensor, ...], constants: tuple[Any, ...]) -> Hashable:
    bits = 0
    for tensor in tensors:
        bits |= address(tensor)
    offsets = bits % PACK_BYTES and tuple(map(_offset, tensors))
    return tensors[0].shape, offsets, is_grad_enabled(), constants


def _offset(tensor: Tensor) -> int:
    return address(tensor) % PACK_BYTES


class PlanCache:
    """One kernel's plans. False stands for arguments that the kernel refuses."""

    def __init__(self, host_positions: Collection[int]) -> None:
        self._host_positions = host_positions
        self._calls: dict[tuple[type, ...], tuple[Getter, Getter, dict[Hashable, Candidates]]] = {}
        """By the arguments' types: how to pick out the tensors and the constants, and the plans."""
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._calls.clear()
        self._count = 0

    def find(self, args: tuple[Any, ...]) -> Plan | bool | None:
        if (calls := self._calls.get(tuple(map(type, args)))) is None:
            return None
        tensors_of, constants_of, plans = calls
        tensors = tensors_of(args)
        try:
            candidates = plans.get(_key(tensors, constants_of(args)), ())
        except RuntimeError:  # sparse and nested tensors have no address or no shape
            return None
        for matches, plan in candidates:
            if matches(*tensors):
                return plan
        return None

    def keep(self, args: tuple[Any, ...], plan: Plan | bool) -> None:
        """Unless an argument needs autograd, the dispatcher or a closer look at every call."""
        tensors_of = _getter([at for at, arg in enumerate(args) if type(arg) in PLAIN])
        tensors = tensors_of(args)
        hosts = [args[at] for at in self._host_positions]
        if (
            any(type(arg) not in (*PLAIN, *_CONSTANTS) for arg in args)
            or any(type(host) is not float and not getattr(host, "is_cpu", False) for host in hosts)
            or any(x.layout != torch.strided or x.is_nested or x.is_neg() for x in tensors)
            or (is_grad_enabled() and any(x.requires_grad for x in tensors))
            or not 0 < len(tensors) == len(set(map(id, tensors)))  # one passed twice may be two next time
        ):
            return
        if self._count >= _MOST_PLANS:
            self.clear()
        constants = [at for at, arg in enumerate(args) if arg is not None and type(arg) not in PLAIN]
        # One plan serves all values of a host input.
        constants_of = _getter([at for at in constants if at not in self._host_positions])
        plans = self._calls.setdefault(tuple(map(type, args)), (tensors_of, constants_of, {}))[2]
        alike = plans.setdefault(_key(tensors, constants_of(args)), [])
        alike[:] = [(tensor_guard(tensors), plan), *alike[: _MOST_ALIKE - 1]]
        self._count += 1

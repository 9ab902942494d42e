"""Running a plain module on this rank's rows, once a check has found that nothing else is needed."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from globalmode import _torch
from globalmode.cache import Cache
from globalmode.comm import agreement, tracing, world
from globalmode.containers import leaves, map_tensors, tensors_in
from globalmode.dispatch import GlobalTensor, redistribute
from globalmode.engine import commands, value_checks
from globalmode.layouts import Layout, Placement, balanced
from globalmode.mode import audit
from globalmode.mode.block import current_global_mode, splitting_nothing, suspended
from globalmode.sbp import partial_sum, split
from globalmode.tensor.global_tensor import versioned_with
from globalmode.tensor.metadata import spec_of, stamp_of
from globalmode.tensor.pieces import piece_of
from globalmode.tensor.sharding import Sharding, target_layout
from globalmode.tensor.spec import TensorSpec, can_be_global, make_spec, spec_like
from globalmode.tensor.wrapping import owned, wrap

_PLAIN_DATA = (type(None), bool, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class _Batch:
    """Along which dimension the inputs are cut, and where."""

    placement: Placement
    dim: int
    extents: tuple[int, ...]

    def covers(self, tensor: Tensor) -> bool:
        is_weight = isinstance(tensor, nn.Parameter)
        return tensor.ndim > self.dim and tensor.shape[self.dim] == sum(self.extents) and not is_weight

    def sharding(self, tensor: Tensor) -> Sharding:
        return _sharding(self, tensor.device.type, tensor.shape)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A plain input split in such a way that a write to it still reaches the caller's tensor."""
        is_plain_rows = not isinstance(tensor, GlobalTensor) and self.covers(tensor)
        return redistribute.mirrored(tensor, self.sharding(tensor)) if is_plain_rows else tensor

    def split(self, tensor: Tensor) -> GlobalTensor:
        sharding = self.sharding(tensor)
        if isinstance(tensor, GlobalTensor) and spec_of(tensor).sharding == sharding:
            return tensor
        return redistribute.borrowed(tensor, sharding)

    def divides(self, spec: TensorSpec) -> bool:
        """Whether a result has the same share of rows on each rank."""
        layout = spec.layout
        if len(set(layout.sbp)) != 1 or layout.sbp[0].dim is None or spec.sharding.cycles > 1:
            return False
        size, extents = layout.shape[layout.sbp[0].dim], layout.cuts[layout.sbp[0].dim]
        return all(own * sum(self.extents) == rows * size for own, rows in zip(extents, self.extents))


@lru_cache(maxsize=256)
def _sharding(batch: _Batch, device_type: str, shape: tuple[int, ...]) -> Sharding:
    placement = batch.placement.with_type(device_type)
    return Sharding(
        Layout.of(placement, [split(batch.dim)] * placement.ndim, shape, {batch.dim: batch.extents})
    )


@dataclass(frozen=True)
class _Passed:
    """A signature that passed the check: each result's spec (None for a whole one), and the arithmetic."""

    specs: Sequence[TensorSpec | None]
    work: tuple[int, int, bool]
    checks_values: bool


class Runner:
    """The verdicts on one module. It does not hold the module, so that it can be kept beside it weakly.

    `is_trusted` spares a stock class the second run, which compares results, and all complaints.
    """

    def __init__(self, is_trusted: bool = False) -> None:
        self._is_trusted = is_trusted
        self._snapshot: audit.Snapshot | None = None
        self._obstacle: str | None = None
        self._verdicts: Cache[Any, _Passed | None] = Cache()
        self._said: set[str] = set()

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with _torch.no_torch_function():
            values = leaves((args, kwargs))
            tensors = [value for value in values if isinstance(value, Tensor)]
            batch = _batch_of(tensors)
            signature = (
                None if batch is None else self._signature(module, batch, values, (len(args), *kwargs))
            )
        if batch is None or signature is None or self._verdicts.get(signature, True) is None:
            return forward(*args, **kwargs)

        with _torch.no_torch_function():
            for tensor in tensors:
                if not isinstance(tensor, GlobalTensor):
                    commands.compare(tensor)
            stamps = [stamp_of(tensor) for tensor in tensors if isinstance(tensor, GlobalTensor)]
            numbers = [value for value in values if type(value) in (int, float)]
            commands.compare(f"{type(module).__name__} on {sum(batch.extents)} rows with {numbers}")
            agreement.fold(hash(tuple(stamps)))
            inputs = map_tensors(lambda t: batch.split(t) if batch.covers(t) else t, (args, kwargs))
        passed = self._verdicts.get(signature)
        if passed is None:
            return self._check(module, forward, batch, inputs, (args, kwargs), signature)
        return commands.replay(_on_own_rows, module, forward, batch, inputs, passed)

    def _signature(self, module: nn.Module, batch: _Batch, values: list[Any], names: Any) -> Any:
        """What a verdict holds for, or None if the call has to go op by op."""
        if self._snapshot is None or not self._snapshot.holds():
            self._snapshot, self._obstacle = audit.Snapshot(module), self.obstacle(module)
            self._verdicts.clear()
        if self._obstacle is not None:
            return self._refuse(module, self._obstacle)
        signature: list[Any] = [batch, names, torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
        signature += [_torch.call_context(), current_global_mode()]
        for value in values:
            if isinstance(value, GlobalTensor) and not batch.covers(value):
                if not value.global_layout.is_broadcast or not value.placement.same_ranks(batch.placement):
                    return self._refuse(module, f"the input {spec_of(value)} is not split by rows")
            elif isinstance(value, Tensor) and not can_be_global(value):
                return self._refuse(module, "an input is not a dense tensor")
            if isinstance(value, Tensor):
                signature.append(
                    (value.shape, value.stride(), value.dtype, value.is_cpu, value.requires_grad)
                )
            elif isinstance(value, _PLAIN_DATA) or type(value) in (int, float):
                signature.append(value if isinstance(value, _PLAIN_DATA) else type(value))
            else:
                return self._refuse(
                    module, f"an input is a {type(value).__name__}, which may hold rows or state"
                )
        if torch.is_grad_enabled():
            signature += [weight.requires_grad for weight in self._snapshot.parameters]
        return None if _torch.call_context() is _torch.TRANSFORMED else tuple(signature)

    def obstacle(self, module: nn.Module) -> str | None:
        return audit.obstacle(module)

    def _check(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        batch: _Batch,
        inputs: Any,
        given: Any,
        signature: Any,
    ) -> Any:
        """Run op by op, which gives the result, and decide about later calls."""
        with _torch.no_torch_function():
            args, kwargs = given = map_tensors(batch.stand_in, given)
        checks_before = value_checks.made
        with splitting_nothing(), audit.watching(module, tensors_in(given)) as findings:
            result = forward(*args, **kwargs)
        checks_values = value_checks.made > checks_before
        with suspended(), _torch.no_subclass_function():
            outputs = tensors_in(result)
            specs = [
                spec_of(t) if isinstance(t, GlobalTensor) and not t.global_layout.is_broadcast else None
                for t in outputs
            ]
            reason = findings.reason or _unfit(result, outputs, specs, batch)
            if reason is None and not self._is_trusted:
                reason = _differs(module, forward, batch, inputs, outputs, specs)
        reason = next(filter(None, commands.exchange(reason)), None)
        log = findings.log
        work = (log.flops, log.flops * batch.extents[_position(batch)] // sum(batch.extents), True)
        dense = [None if spec is None else spec.with_sharding(spec.sharding) for spec in specs]
        self._verdicts.keep(signature, None if reason else _Passed(dense, work, checks_values))
        if reason:
            self._refuse(module, reason)
        return result

    def _refuse(self, module: nn.Module, reason: str) -> None:
        if not self._is_trusted and reason not in self._said:
            self._said.add(reason)
            warnings.warn(f"data_parallel({type(module).__name__}) stays op by op: {reason}.", stacklevel=2)


def _on_own_rows(
    module: nn.Module, forward: Callable[..., Any], batch: _Batch, inputs: Any, passed: _Passed
) -> Any:
    if tracing.listeners:
        tracing.record_work(*passed.work)
    with suspended():
        try:
            result, pieces = _run_own_rows(module, forward, batch, inputs)
        except Exception as error:
            agreement.raise_everywhere(error)
        if passed.checks_values:
            value_checks.make()
        specs = iter(passed.specs)
        return map_tensors(lambda piece: _joined(piece, next(specs), pieces), result)


def _position(batch: _Batch) -> int:
    return batch.placement.flat.index(world.rank())


def _batch_of(tensors: Sequence[Tensor]) -> _Batch | None:
    """The rows of the first split input, or under `sbp.auto` of the first input, if every rank gets some."""
    block = current_global_mode()
    spread = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    lead = next((spec_of(tensor) for tensor in spread if tensor.global_layout.cuts), None)
    if lead is not None:
        placement, dim = lead.layout.placement, next(iter(lead.layout.cuts))
        if set(lead.layout.sbp) != {split(dim)}:
            return None
        is_even = not lead.lopsided and lead.sharding.cycles == 1
        extents = lead.layout.cuts[dim] if is_even else balanced(lead.shape[dim], *placement.shape)
    elif block.splits and tensors and can_be_global(tensors[0]) and tensors[0].ndim > 1:
        assert block.placement is not None
        placement, dim = spread[0].placement if spread else block.placement, 0
        extents = balanced(tensors[0].shape[0], *placement.shape)
    else:
        return None
    if 0 in extents or len(extents) != world.world_size() or (lead is None and len(extents) == 1):
        return None
    if not all(tensor.placement.same_ranks(placement) for tensor in spread):
        return None
    return _Batch(placement, dim, extents)


def _unfit(
    result: Any, outputs: Sequence[Tensor], specs: Sequence[TensorSpec | None], batch: _Batch
) -> str | None:
    for value in leaves(result):
        if not isinstance(value, (Tensor, *_PLAIN_DATA)):
            return f"it returns a {type(value).__name__}, which may depend on the rows"
    for output, spec in zip(outputs, specs):
        if spec is None and output.requires_grad:
            return "it returns a tensor that is not split by rows but requires a gradient"
        if spec is not None and not batch.divides(spec):
            return f"rows meet in a result, which is {spec}"
    return None


def _differs(
    module: nn.Module,
    forward: Callable[..., Any],
    batch: _Batch,
    inputs: Any,
    outputs: Sequence[Tensor],
    specs: Sequence[TensorSpec | None],
) -> str | None:
    try:
        own = tensors_in(_run_own_rows(module, forward, batch, inputs)[0])
    except Exception as error:
        return f"on this rank's rows alone it raises {error!r}"
    expected = [piece_of(t) if isinstance(t, GlobalTensor) else t for t in outputs]
    if len(own) != len(expected) or not all(map(_is_close, own, expected)):
        return "on this rank's rows alone it gives another result"
    return audit.stray_gradient(own)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if type(actual) is GlobalTensor or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (actual.is_floating_point() or actual.is_complex()) or not actual.numel():
        return torch.equal(actual, expected)
    # The same kernels ran on the same rows, unless the module compiles itself or has a fused path.
    rounding = min(256 * torch.finfo(actual.dtype).eps, 0.03)
    scale = expected.detach().abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(actual, expected, rtol=0, atol=rounding * scale, equal_nan=True)


def _run_own_rows(
    module: nn.Module, forward: Callable[..., Any], batch: _Batch, inputs: Any
) -> tuple[Any, list[Tensor]]:
    """The plain result for this rank's rows, and the plain inputs that gave it."""
    pieces: list[Tensor] = []

    def local(tensor: Tensor) -> Tensor:
        is_rows = isinstance(tensor, GlobalTensor) and bool(tensor.global_layout.cuts)
        pieces.append(redistribute.local_piece(tensor) if is_rows else _shared(tensor, batch.placement))  # type: ignore[arg-type]
        return pieces[-1]

    args, kwargs = map_tensors(local, inputs)
    with _summing_gradients(module, batch.placement):
        return forward(*args, **kwargs), pieces


def _shared(tensor: Tensor, placement: Placement) -> Tensor:
    """A whole tensor for this rank's rows to use. Its gradient from them is one term of a sum."""

    def backward(grad: Tensor) -> Tensor:
        layout = target_layout(
            placement.with_type(grad.device.type), (partial_sum,) * placement.ndim, tuple(grad.shape)
        )
        spec = spec_like(grad, Sharding(layout))
        return redistribute.from_piece(grad, layout) if grad.requires_grad else wrap(spec.conform(grad), spec)

    result = redistribute.differentiable(
        tensor, lambda t: (commands.read(t) if isinstance(t, GlobalTensor) else t).detach(), backward
    )
    if result.grad_fn is not None:
        _torch.run_early(result.grad_fn)  # so that summing overlaps the rest of the backward pass
    return result


@contextmanager
def _summing_gradients(module: nn.Module, placement: Placement) -> Iterator[None]:
    slots = []
    if torch.is_grad_enabled():
        tables = [_torch.own_tensors(child)[0] for child in module.modules()]
        slots = [
            (table, name, p)
            for table in tables
            for name, p in table.items()
            if p is not None and p.requires_grad
        ]
    stand_ins = {id(weight): _shared(weight, placement) for weight in {id(p): p for *_, p in slots}.values()}
    for table, name, weight in slots:
        table[name] = stand_ins[id(weight)]
    try:
        yield
    finally:
        for table, name, weight in slots:
            table[name] = weight


def _joined(piece: Tensor, spec: TensorSpec | None, inputs: Sequence[Tensor]) -> Tensor:
    if spec is None:
        return piece
    if piece.shape != spec.piece_shape:  # a number among the arguments changed a size
        ((dim, extents),) = spec.layout.cuts.items()
        own = spec.piece_shape[dim]
        extents = tuple(extent * piece.shape[dim] // own for extent in extents)
        shape = [sum(extents) if d == dim else size for d, size in enumerate(piece.shape)]
        spec = make_spec(
            Sharding(Layout.of(spec.layout.placement, spec.layout.sbp, shape, {dim: extents})), piece.dtype
        )
    whole = spec
    source = next((t for t in inputs if t.untyped_storage() is piece.untyped_storage()), None)
    return redistribute.differentiable(
        piece,
        lambda own: versioned_with(own, wrap(owned(own.detach(), whole, source), whole)),
        lambda grad: redistribute.local_piece(redistribute.borrowed(grad, whole.sharding)),
    )

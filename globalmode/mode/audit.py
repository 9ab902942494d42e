"""Watching one call of a module for anything that would make it unsafe to run on a rank's rows alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from globalmode import _torch, arguments
from globalmode._torch import Op
from globalmode.comm import tracing
from globalmode.comm.source_lines import caller
from globalmode.convert import in_place
from globalmode.dispatch import GlobalTensor
from globalmode.dispatch.redistribute import Redistribute
from globalmode.tensor.metadata import storage_key

_READS = frozenset([Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__])
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


class Snapshot:
    """A module's submodules, attributes, hooks and training mode, to be compared by identity.

    Unless it is `thorough` it is meant for every call, and leaves out what cannot make rows meet: which
    tensors the weights are, and the settings of torch's own layers.
    """

    def __init__(self, module: nn.Module, thorough: bool = False) -> None:
        self.parameters = list(module.parameters())
        self._tensors = [*self.parameters, *module.buffers()]
        self._conversions = in_place.conversions
        children = list(module.modules())
        self._hooks = [table for child in children for table in _torch.children_and_hooks(child)[1:]]
        self._hooks += _torch.global_hooks()
        # Empty tables are many, and stay so. Those of hooks are looked at only once some hook has been made.
        self._hooks_made = _torch.hooks_made()
        self._hook_count = sum(map(len, self._hooks))
        self._tables = [table for table in self._hooks if table]
        entries = [(table, key) for table in self._tables for key in table]
        for child in children:
            submodules = _torch.children_and_hooks(child)[0]
            is_container = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
            contents = [submodules] if submodules or is_container else []
            contents += _torch.own_tensors(child) if thorough else ()
            is_plain_layer = not thorough and type(child).__module__.startswith("torch.nn.")
            names = ["training"] if is_plain_layer else vars(child).keys() - _BOOKKEEPING
            self._tables += [vars(child), *contents]
            entries += [(vars(child), name) for name in names]
            entries += [(table, key) for table in contents for key in table]
        self._owners, self._keys = zip(*entries)
        self._values = list(map(dict.get, self._owners, self._keys))
        self._lengths = list(map(len, self._tables))

    def holds(self) -> bool:
        if self._conversions != in_place.conversions:
            if any(isinstance(tensor, GlobalTensor) for tensor in self._tensors):
                return False
            self._conversions = in_place.conversions
        if self._hooks_made != _torch.hooks_made():
            if sum(map(len, self._hooks)) != self._hook_count:
                return False
            self._hooks_made = _torch.hooks_made()
        return list(map(len, self._tables)) == self._lengths and all(
            map(is_, map(dict.get, self._owners, self._keys), self._values)
        )


def obstacle(module: nn.Module) -> str | None:
    """Why the module cannot run on pieces, as far as can be told without calling it."""
    if any(_torch.global_hooks()):
        return "global module hooks are installed, and would see only this rank's rows"
    for name, child in module.named_modules():
        if any(_torch.children_and_hooks(child)[1:]):
            return f"{name or 'the module'} has hooks, which would see only this rank's rows"
    if any(isinstance(tensor, GlobalTensor) for tensor in (*module.parameters(), *module.buffers())):
        return "its weights are global tensors; leave them plain"
    return None


class Findings:
    """What a watched call did."""

    def __init__(self, log: tracing.Trace) -> None:
        self.log = log
        self.reason: str | None = None

    def add(self, what: str) -> None:
        self.reason = self.reason or f"{what} at {caller()}"


@contextmanager
def watching(module: nn.Module, inputs: Sequence[Tensor]) -> Iterator[Findings]:
    before = Snapshot(module, thorough=True)
    held = [value for child in module.modules() for value in vars(child).values()]
    lengths = [(value, len(value)) for value in held if isinstance(value, list | dict | set)]
    kept = [*inputs, *module.parameters(), *module.buffers(), *(v for v in held if isinstance(v, Tensor))]
    with tracing.trace() as log, _torch.eager_only():
        findings = Findings(log)
        with _Functions(findings), _Ops(findings, kept):
            yield findings
    for events in log.fallbacks, log.collectives:
        if events:
            findings.reason = findings.reason or f"rows meet at {events[0].source}"
    if not before.holds() or any(len(value) != length for value, length in lengths):
        findings.reason = findings.reason or "the call wrote to an attribute"


def _memory(tensor: Tensor) -> object:
    with _torch.no_torch_function():
        if isinstance(tensor, GlobalTensor):
            return storage_key(tensor)
        return tensor.untyped_storage() if _torch.has_storage(tensor) else tensor


class _Functions(torch.overrides.TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            self.findings.add("a tensor's value is read")
        return func(*args, **(kwargs or {}))


class _Ops(_torch.DispatchMode):
    def __init__(self, findings: Findings, kept: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.findings = findings
        self.kept = {id(memory): memory for memory in map(_memory, kept)}
        self.saving_hooks = _torch.saved_tensor_hooks()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags or arguments.name_of(op) in ("item", "is_nonzero"):
            self.findings.add("a tensor's value is read")
        elif torch.Tag.nondeterministic_seeded in op.tags and _draws(op, args, kwargs):
            self.findings.add("random numbers are drawn")
        elif _torch.schema(op).is_mutable:
            tensors = arguments.operands(args, kwargs)
            if any(id(_memory(tensors[i])) in self.kept for i in arguments.written(op, args, kwargs)):
                self.findings.add("an input, a weight or an attribute is written")
        if _torch.saved_tensor_hooks() != self.saving_hooks:
            self.findings.add("activations are checkpointed")
        return op(*args, **kwargs)


def _draws(op: Op, args: Any, kwargs: Any) -> bool:
    """Attention, dropout and recurrent ops carry the random tag even when they drop nothing."""
    positional, named = arguments.with_defaults(op, args, kwargs)
    values = dict(zip((argument.name for argument in _torch.schema(op).arguments), positional)) | named
    return all(values[name] for name in ("dropout_p", "dropout", "train", "training") if name in values)


def stray_gradient(outputs: Sequence[Tensor]) -> str | None:
    """Whether a gradient of a rank's own outputs could reach a leaf without being summed over the ranks."""
    nodes, seen = [output.grad_fn for output in outputs], set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or node.name() == f"{Redistribute.__name__}Backward":
            continue
        if hasattr(node, "variable"):
            return "it uses a tensor that requires a gradient but is neither an input nor a parameter"
        if node.name() == "CheckpointFunctionBackward":
            return "activations are checkpointed"
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
    return None

"""Recording a sample of every module's inputs and outputs, and finding where two recordings part."""

import os
import pickle
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import globalmode
from globalmode.check.compare import Comparer, to_numpy
from globalmode.comm import world
from globalmode.comm.source_lines import SourceLine
from globalmode.launch.report.summary import short
from globalmode.launch.report.tally import users_lines

SEGMENTS = 64
MOST_CALLS = 200_000


class Sample(NamedTuple):
    """A tensor in bounded space: the first, least, greatest and mean value of each of a few segments."""

    dtype: str
    shape: tuple[int, ...]
    values: Any


class Call(NamedTuple):
    name: str
    number: int
    source: SourceLine | None
    inputs: list[Sample]
    outputs: list[Sample]


class Probe:
    """Every rank reads the tensors, since reading is collective; only the first has a real file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._owner = os.getpid(), threading.get_ident()
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._roots: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._total = 0
        self._inputs: dict[int, list[Sample]] = {}

    def watch(self) -> None:
        torch.backends.mha.set_fastpath_enabled(False)  # It skips a layer's modules, in one process only.
        register_module_forward_pre_hook(self._before)
        register_module_forward_hook(self._after)

    def _is_on(self) -> bool:
        is_own = self._owner == (os.getpid(), threading.get_ident())
        return (
            is_own and self._total < MOST_CALLS and not world.is_working_alone()
        )  # Any rank may get an item.

    def _before(self, module: nn.Module, inputs: Any) -> None:
        if not self._is_on():
            return
        if module not in self._names:
            root = type(module).__name__
            self._roots[root] += 1
            prefix = root if self._roots[root] == 1 else f"{root}#{self._roots[root]}"
            for name, each in module.named_modules(prefix=prefix):
                self._names.setdefault(each, name if each is module else f"{name} ({type(each).__name__})")
        self._inputs[id(module)] = _samples(inputs)  # now, since the module may work in place

    def _after(self, module: nn.Module, _: Any, outputs: Any) -> None:
        if not self._is_on() or module not in self._names:
            return
        name = self._names[module]
        self._calls[name] += 1
        self._total += 1
        source = next(iter(users_lines()), None)
        inputs = self._inputs.pop(id(module), [])
        self._file.write(pickle.dumps(Call(name, self._calls[name], source, inputs, _samples(outputs))))


def _samples(value: Any) -> list[Sample]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [sample for each in value for sample in _samples(each)]
    if not isinstance(value, torch.Tensor) or value.is_meta or value.is_nested:
        return []
    with torch.no_grad(), globalmode.global_mode(False):
        try:
            flat = to_numpy(globalmode.gather(value)).reshape(-1)
        except globalmode.GlobalModeError:
            raise
        except RuntimeError:  # inside vmap or a trace, a tensor has no values to read
            return []
    flat = (np.stack([flat.real, flat.imag], 1).reshape(-1) if np.iscomplexobj(flat) else flat).astype(float)
    if flat.size > 4 * SEGMENTS:
        starts = np.linspace(0, flat.size, SEGMENTS, endpoint=False).astype(int)
        with np.errstate(all="ignore"):
            least, greatest, total = (
                each.reduceat(flat, starts) for each in (np.minimum, np.maximum, np.add)
            )
            flat = np.concatenate([flat[starts], least, greatest, total / np.diff(starts, append=flat.size)])
    return [Sample(str(value.dtype), tuple(value.shape), flat)]


def first_difference(one: Path, many: Path, comparer: Comparer) -> tuple[int, str | None]:
    """How many calls matched, and a description of the first one that did not."""
    matched = 0
    later = _read(many)
    for a in _read(one):
        b = next(later, None)
        where = f" at {short(a.source)}" if a.source else ""
        call = f"{a.name}, call {a.number}{where}"
        if b is None or b.name != a.name:
            return matched, f"{call}: the ranks {f'ran {b.name} instead' if b else 'never finished it'}."
        here = comparer.at("modules").at(a.name).at(a.number, series="call")
        inputs_differ = _difference(a.inputs, b.inputs, here.at("inputs"))
        if problem := _difference(a.outputs, b.outputs, here):
            if not a.inputs:
                cause = ""
            elif inputs_differ:
                cause = " Its input already differed, so look at the code just before it."
            else:
                cause = " Its input was the same."
            return matched, f"{call}: {problem}.{cause}"
        matched += 1
    extra = next(later, None)
    return matched, f"{extra.name}, call {extra.number}: only the ranks ran it." if extra else None


def _difference(one: list[Sample], many: list[Sample], comparer: Comparer) -> str | None:
    shapes = [", ".join(f"{s.dtype.removeprefix('torch.')}{list(s.shape)}" for s in x) for x in (one, many)]
    if shapes[0] != shapes[1]:
        return f"{shapes[0] or 'no tensor'} in one process, {shapes[1] or 'no tensor'} on ranks"
    for index, (a, b) in enumerate(zip(one, many)):
        is_float = "float" in a.dtype or "complex" in a.dtype
        # Rounding in a sum follows the size of its terms, for which the tensor's larger values stand.
        scale = max(1.0, np.abs(a.values[np.isfinite(a.values)]).max(initial=0) / 10)
        if (comparer.at(index) if is_float else Comparer(0)).arrays(
            a.values / scale, b.values / scale, a.dtype
        ):
            with np.errstate(all="ignore"):
                gap = np.abs(a.values - b.values)[a.values != b.values].max()
            return f"values differ by {gap:.3g}"
    return None


def _read(path: Path) -> Iterator[Call]:
    if not path.exists():
        return
    with path.open("rb") as file:
        while True:
            try:
                yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):  # a run that failed may stop in mid-record
                return

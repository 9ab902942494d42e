"""A launcher's decisions, recorded once, so that later calls only allocate and launch.

A plan assumes that the launcher and the checks looked at nothing but what `plan_cache` compares, and that
fresh memory starts on a 16-byte boundary.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from globalmode_kernels.runtime.program import Driver, Entry, packed

Values = list[Any]
"""A call's arguments, then None, and then the tensors that the call has made."""
Pointers = tuple[Tensor | None, ...]


class Plan:
    """A launcher allocates, copies and launches through this. `replay` does the same for other tensors.

    `host_values` are the floats that were read from host inputs. They end each launch's arguments.
    """

    def __init__(self, driver: Driver, args: Sequence[Any], host_values: tuple[float, ...] = ()) -> None:
        self.driver, self.device, self.multiprocessors = driver, args[0].device, driver.multiprocessors
        self._values: Values = [*args, None]
        self._host_values = host_values
        self._makers: list[Callable[[Values], Tensor]] = []
        self._launches: list[tuple[Entry, int, tuple[int, int], Callable[[Values], Any], Any]] = []
        self._results: Callable[[Values], Any] = list

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous tensor, by default of the first argument's dtype."""
        size = tuple(shape)
        if dtype is None and size == self._values[0].shape and self._values[0].is_contiguous():
            return self.empty_like(self._values[0])
        if dtype is None and size:  # torch parses this form fastest
            return self._make(lambda values: values[0].new_empty(*size))
        return self._make(lambda values: values[0].new_empty(size, dtype=dtype))

    def empty_like(self, tensor: Tensor) -> Tensor:
        at = self._position(tensor)
        return self._make(lambda values: torch.empty_like(values[at]))

    def copied(self, tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
        """The tensor itself if it is dense in that layout, and else a copy that is."""
        if tensor.is_contiguous(memory_format=layout):
            return tensor
        at = self._position(tensor)
        return self._make(lambda values: values[at].contiguous(memory_format=layout))

    def with_dense_rows(self, tensor: Tensor) -> Tensor:
        """The tensor itself if its last dimension has no gaps, and else a copy."""
        return tensor if tensor.stride(-1) == 1 else self.copied(tensor)

    def launch(
        self, entry: Entry, blocks: int, block: tuple[int, int], pointers: Pointers, *numbers: float
    ) -> None:
        constants = packed(numbers)
        self._launches.append((entry, blocks, block, itemgetter(*map(self._position, pointers)), constants))
        self.driver.launch(entry, blocks, block, (*pointers, *constants, *self._host_values))

    def finish(self, result: Any) -> None:
        """Note which tensors the launcher returned, and let go of all of them."""
        if isinstance(result, list):
            positions = list(map(self._position, result))
            self._results = lambda values: [values[at] for at in positions]
        else:
            self._results = itemgetter(*map(self._position, result if type(result) is tuple else [result]))
        self._values.clear()

    def replay(self, args: Sequence[Any], host_values: tuple[float, ...] = ()) -> Any:
        values = [*args, None]
        for make in self._makers:
            values.append(make(values))
        for entry, blocks, block, pointers, constants in self._launches:
            self.driver.launch(entry, blocks, block, pointers(values) + constants + host_values)
        return self._results(values)

    def _make(self, make: Callable[[Values], Tensor]) -> Tensor:
        self._makers.append(make)
        self._values.append(tensor := make(self._values))
        return tensor

    def _position(self, tensor: Tensor | None) -> int:
        return next(at for at, value in enumerate(self._values) if value is tensor)

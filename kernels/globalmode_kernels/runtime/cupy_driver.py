"""Launching through CuPy, on torch's tensors and torch's current stream."""

from importlib import import_module
from typing import Any

import torch

from globalmode._torch import cuda_stream_handle
from globalmode_kernels.runtime.cache import load_or_compile
from globalmode_kernels.runtime.program import Argument, Entry, packed


class CupyDriver:
    """Runs kernels on one GPU. Each `.cu` file is loaded at its first launch with a dtype."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = import_module("cupy.cuda")
        self._index = device.index
        properties = torch.cuda.get_device_properties(device)
        self._arch = 10 * properties.major + properties.minor
        self._functions: dict[Entry, Any] = {}
        self._streams: dict[int, Any] = {}
        self.multiprocessors: int = properties.multi_processor_count

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._index):
            return torch.cuda.is_current_stream_capturing()

    def launch(self, entry: Entry, blocks: int, block: tuple[int, int], args: tuple[Argument, ...]) -> None:
        if torch.cuda.current_device() == self._index:
            self._launch(entry, blocks, block, args)
        else:
            with torch.cuda.device(self._index):
                self._launch(entry, blocks, block, args)

    def _launch(self, entry: Entry, blocks: int, block: tuple[int, int], args: tuple[Argument, ...]) -> None:
        function = self._functions.get(entry) or self._load(entry)
        # The stream is looked up at every launch: it differs under graph capture and `torch.cuda.stream`.
        handle = cuda_stream_handle(self._index)
        if handle not in self._streams:
            self._streams[handle] = self._cuda.Stream.from_external(torch.cuda.current_stream(self._index))
        function((blocks,), block, packed(args), stream=self._streams[handle])

    def _load(self, wanted: Entry) -> Any:
        image, symbols = load_or_compile(wanted.source, wanted.dtype, self._arch)
        module = self._cuda.Module()
        module.load(image)
        # Each function keeps its module loaded.
        self._functions.update({entry: module.get_function(name) for entry, name in symbols.items()})
        return self._functions[wanted]

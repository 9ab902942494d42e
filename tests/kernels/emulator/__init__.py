"""A driver that runs the kernels' `.cu` files on the CPU, under the address, alignment and bounds sanitizers.

It takes the place of CuPy and nothing else: grids, blocks, pack widths and packed arguments come from the
real launchers.
"""

import atexit
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from globalmode_kernels.runtime import drivers, nvrtc
from globalmode_kernels.runtime.kernel import KERNELS
from globalmode_kernels.runtime.program import MOST_BLOCKS, SOURCES, packed

HERE = Path(__file__).parent
FLAGS = [
    *("-std=c++20", "-O1", "-g1", "-fno-strict-aliasing", "-ffp-contract=off", "-Wno-unknown-pragmas"),
    *("-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"),
]
PACKED_AS = {"r": "uint64", "w": "uint64", "i": "int64", "f": "float32"}


class KernelFault(AssertionError):
    """A sanitizer or the emulator stopped the kernel."""


def build(sources, folder):
    """Compile every entry of the sources into one program."""
    lines = ['#include "shim.h"', *(f'#include "{source.path}"' for source in sources)]
    entries = [entry for source in sources for dtype in source.dtypes for entry in source.entries(dtype)]
    lines += [f'Entry entry{n} = entry<{e}>("{_name(e)}", {e});' for n, e in enumerate(entries)]
    (folder / "entries.cc").write_text("\n".join(lines))
    program = folder / "emulator"
    includes = [f"-I{HERE}", f"-I{SOURCES}", "-isystem", nvrtc.headers()]
    command = ["g++", *FLAGS, *includes, folder / "entries.cc", HERE / "runner.cc", "-o", program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return program


@functools.cache
def program_of_all_kernels():
    folder = tempfile.mkdtemp(prefix="globalmode-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return build([kernel.source for kernel in KERNELS.values()], Path(folder))


class Emulator:
    """`launches` lists each launch's entry and number of blocks."""

    def __init__(self, program, multiprocessors=132):
        self.program = program
        self.multiprocessors = multiprocessors
        self.reverse = False
        self.capturing = False
        self.launches = []
        self._memory = program.with_name(f"memory-{os.getpid()}-{id(self)}")
        self._process = None

    @contextmanager
    def serving(self, device):
        with mock.patch.dict(drivers.DRIVERS, {torch.device(device): self}):
            yield self

    def calls(self):
        """How often each kernel has run since this was last asked. A norm may take several launches."""
        last = [entry for entry, _ in self.launches if not entry.function.endswith(("_moments", "_affine"))]
        self.launches.clear()
        return Counter(entry.source.name for entry in last)

    def is_capturing(self):
        return self.capturing

    def launch(self, entry, blocks, block, args):
        assert 1 <= blocks <= MOST_BLOCKS
        assert entry in entry.source.entries(entry.dtype)
        self.launches.append((entry, blocks))
        kinds, values = self._ask(f"kinds {_name(entry)}"), packed(args)
        assert [value.dtype.name for value in values] == [PACKED_AS[kind] for kind in kinds], entry

        words, buffers, size = [], [], 0
        for kind, arg, value in zip(kinds, args, values):
            bits = int.from_bytes(value.tobytes(), "little")
            if not isinstance(arg, torch.Tensor):
                words.append(f"{value.dtype.kind} {bits}")
                continue
            # The copy is aligned as the original is, and keeps its strides. Gaps stay holes in the file.
            span = 1 + sum((n - 1) * stride for n, stride in zip(arg.shape, arg.stride()))
            start = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE + 256 + bits % 256
            size = start + span * arg.itemsize
            buffers.append((kind, self.host_view(arg), start, span))
            words.append(f"b {start} {span * arg.itemsize}")

        with self._memory.open("r+b") as file:
            file.truncate(0)
            file.truncate(size)
            memory = mmap.mmap(file.fileno(), size)
        outputs = []
        for kind, tensor, start, span in buffers:
            flat = torch.frombuffer(memory, dtype=tensor.dtype, count=span, offset=start)
            if kind == "w":
                outputs.append((tensor, flat.fill_(torch.nan).as_strided(tensor.shape, tensor.stride())))
            else:
                once = [1 if stride == 0 else n for n, stride in zip(tensor.shape, tensor.stride())]
                flat.as_strided(once, tensor.stride()).copy_(
                    tensor.detach().as_strided(once, tensor.stride())
                )
        self._ask(
            f"launch {_name(entry)} {int(self.reverse)} {blocks} {block[0]} {block[1]} {' '.join(words)}"
        )
        for tensor, written in outputs:
            tensor.copy_(written)

    def host_view(self, tensor):
        """The tensor's memory as a CPU tensor. Replace this to serve another device."""
        return tensor

    def close(self):
        if self._process is not None:
            self._process.communicate()
            self._process = None

    def _ask(self, line):
        if self._process is None:
            self._memory.touch()
            self._process = subprocess.Popen(
                [self.program, self._memory],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
            )
        print(line, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline().strip()
        if not answer:
            process, self._process = self._process, None
            raise KernelFault(process.communicate()[1])
        return answer


def _name(entry):
    return str(entry).replace(" ", "")

import pytest
import torch
from globalmode_kernels.runtime.kernel import KERNELS

from tests.kernels.emulator import Emulator, program_of_all_kernels


@pytest.fixture(scope="session")
def _running_emulator():
    """Every kernel has passed its first-use check on this one, so tests see only their own launches."""
    emulator = Emulator(program_of_all_kernels())
    for kernel in KERNELS.values():
        for dtype in kernel.source.dtypes:
            assert kernel.is_trusted(emulator, torch.device("cpu"), dtype)
    yield emulator
    emulator.close()


@pytest.fixture
def emulator(_running_emulator):
    """While this is in use, CPU tensors run the CUDA kernels."""
    _running_emulator.launches.clear()
    _running_emulator.reverse = False
    for kernel in KERNELS.values():
        kernel.plans.clear()
    with _running_emulator.serving("cpu"):
        yield _running_emulator


@pytest.fixture
def fresh_emulator(_running_emulator):
    """One on which no kernel has been checked yet."""
    emulator = Emulator(_running_emulator.program)
    with emulator.serving("cpu"):
        yield emulator
    emulator.close()


@pytest.fixture
def emulator_program():
    return program_of_all_kernels()

import pytest

from tests import simulated_cuda
from tests.kernels.emulator import program_of_all_kernels


@pytest.fixture
def emulator_program():
    return program_of_all_kernels()


@pytest.fixture
def cuda_guard():
    return simulated_cuda.guard_library()

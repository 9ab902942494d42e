import pytest

from tests.kernels.emulator import program_of_all_kernels


@pytest.fixture
def emulator_program():
    return program_of_all_kernels()

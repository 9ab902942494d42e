import os

from tests import simulated_cuda
from tests.simulated_cuda import runtime

gpus, memory_limit, library = os.environ["SIMULATED_CUDA"].split(" ", 2)
simulated_cuda.install(library, int(gpus))
runtime.machine.memory_limit = int(memory_limit)

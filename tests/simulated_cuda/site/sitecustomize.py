import os

from tests import simulated_cuda

gpus, library = os.environ["SIMULATED_CUDA"].split(" ", 1)
simulated_cuda.install(library, int(gpus))

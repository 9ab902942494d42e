"""`llama_steps.py`, edited for FSDP2."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.llama_steps import BATCH, llama, train


def mean(loss):
    dist.all_reduce(loss)
    return loss / dist.get_world_size()


dist.init_process_group("gloo")
mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), llama()
for module in *model.model.layers, model:
    fully_shard(module, mesh=mesh)
own = BATCH // dist.get_world_size()
train(model, slice(dist.get_rank() * own, (dist.get_rank() + 1) * own), mean)
dist.destroy_process_group()

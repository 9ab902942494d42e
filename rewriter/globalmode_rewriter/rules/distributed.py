"""Code that shares out work among processes by itself."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import visits

_HARMLESS = {"is_available", "is_initialized", "is_nccl_available", "is_gloo_available"}
_BY_HAND = (
    "torch.distributed.",
    "torch.nn.parallel.DistributedDataParallel",
    "torch.nn.parallel.distributed.",
    "torch.utils.data.DistributedSampler",
    "torch.utils.data.distributed.",
    "torch.multiprocessing.spawn",
    "accelerate.Accelerator",
    "accelerate.PartialState",
    "deepspeed.init",
    "horovod.",
    "transformers.Trainer",
    "transformers.Seq2SeqTrainer",
    "lightning.Trainer",
    "lightning.Fabric",
    "lightning.pytorch.Trainer",
    "pytorch_lightning.Trainer",
)


@visits(
    "Call",
    when=(
        *("distributed", "DistributedDataParallel", "DistributedSampler", "spawn", "deepspeed", "horovod"),
        *("Accelerator", "PartialState", "Trainer", "Seq2SeqTrainer", "Fabric"),
    ),
    under_leader=True,
)
def distributed(call: cst.Call, module: Context) -> cst.Call:
    """Such code splits the batch and guards its writes already; converting any of it would do so twice."""
    for name in module.called():
        if name.startswith(_BY_HAND) and name.rpartition(".")[2] not in _HARMLESS:
            module.refuse(
                f"{name} deals with ranks by itself, so the script runs on every rank as it is. That differs "
                "from one process: each rank takes its own batches, so the steps and the batch size change, "
                "and unguarded writes repeat. For the results of one process, use `globalmode run --leader`"
            )
    return call

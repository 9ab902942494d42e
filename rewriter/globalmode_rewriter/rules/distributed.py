"""Code that shares out work among processes by itself."""

import libcst as cst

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
    cst.Call,
    when=(
        *("distributed", "DistributedDataParallel", "DistributedSampler", "spawn", "deepspeed", "horovod"),
        *("Accelerator", "PartialState", "Trainer", "Seq2SeqTrainer", "Fabric"),
    ),
)
def distributed(call: cst.Call, module: Context) -> cst.Call:
    """Such code splits the batch and guards its writes already; converting any of it would do so twice."""
    for name in module.called():
        if name.startswith(_BY_HAND) and name.rpartition(".")[2] not in _HARMLESS:
            module.refuse(
                f"{name} deals with ranks by itself, so this file is left as it is; to have it converted, "
                "remove that code, or mark the call `# globalmode: skip` if it does no harm"
            )
    return call

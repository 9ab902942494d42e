"""Calls that name a CUDA device where the mode does not see it."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites
from globalmode_rewriter.syntax import argument, text_of

# Where each function takes its device, and whether leaving it out may still mean a GPU.
_DEVICE_ARGUMENT = {
    "torch.Generator": (0, "device", False),
    "torch.set_default_device": (0, "device", False),
    "torch.autocast": (0, "device_type", False),
    "torch.amp.autocast": (0, "device_type", False),
    "torch.GradScaler": (0, "device", True),
    "torch.amp.GradScaler": (0, "device", True),
    "torch.load": (1, "map_location", True),
    "torch.jit.load": (1, "map_location", False),
    "torch.hub.load_state_dict_from_url": (2, "map_location", True),
    "safetensors.torch.load_file": (1, "device", False),
    "safetensors.safe_open": (2, "device", False),
}


@rewrites(*_DEVICE_ARGUMENT, under_leader=True)
def device_argument(call: cst.Call, module: Context) -> cst.Call:
    """`"cuda:0"` must mean this rank's GPU, or the CPU under `--device cpu`."""
    position, keyword, defaults_to_gpu = _DEVICE_ARGUMENT[min(module.called() & _DEVICE_ARGUMENT.keys())]
    device = argument(call, position, keyword)
    may_be_gpu = defaults_to_gpu if device is None else text_of(device) not in ("cpu", "meta")
    return module.wrap(call, "adapt") if may_be_gpu else call

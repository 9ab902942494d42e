"""The public names that work with global tensors. Importing this joins all the layers below it."""

from globalmode import _torch
from globalmode.convert import from_local, gather, shard_weights, to_global, to_local
from globalmode.dispatch import GlobalTensor, patches
from globalmode.mode import current_global_mode, global_mode
from globalmode.programs.hook import data_parallel, intercept_module_calls

__all__ = [
    "GlobalTensor",
    "current_global_mode",
    "data_parallel",
    "from_local",
    "gather",
    "global_mode",
    "shard_weights",
    "to_global",
    "to_local",
]


def _teach_compiler() -> None:
    from globalmode.compiling import frontend  # Most programs never compile.

    frontend.install()


patches.register(lambda: _torch.when_compiler_loads(_teach_compiler))
patches.register(intercept_module_calls)

"""Ways to make a tensor that a torch function mode does not see."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites


@rewrites("torch.from_numpy", "torch.frombuffer", passed_to="adapt", under_leader=True)
@rewrites(
    "torch.Tensor",
    *(
        f"{home}.{kind}Tensor"
        for home in ("torch", "torch.cuda")
        for kind in ["Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"]
    ),
    under_leader=True,
)
def source(call: cst.Call, module: Context) -> cst.Call:
    """They become source ops, like `torch.tensor`."""
    return module.wrap(call, "adapt")

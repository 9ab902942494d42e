"""The `device_map` of Hugging Face loaders."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import visits
from globalmode_rewriter.syntax import text_of

_LOADERS = ("from_pretrained", "from_single_file", "pipeline")


@visits("Call", when=("device_map",), under_leader=True)
def device_map(call: cst.Call, module: Context) -> cst.Call:
    """`"auto"` would spread each rank's copy of the model over every rank's GPU."""
    function = call.func
    name = function.attr if isinstance(function, cst.Attribute) else function
    if not isinstance(name, cst.Name) or name.value not in _LOADERS:
        return call
    values = (arg.value for arg in call.args if arg.keyword and arg.keyword.value == "device_map")
    return module.wrap(call, "adapt") if any(text_of(value) != "cpu" for value in values) else call

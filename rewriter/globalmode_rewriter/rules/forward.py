"""The `forward` of an `nn.Module`."""

import sys

import libcst as cst

from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import visits
from globalmode_rewriter.syntax import dotted

_NOT_PLAIN_METHODS = {"staticmethod", "classmethod", "property", "overload", "script_method"}


@visits(cst.FunctionDef, when=("forward",))
def forward(function: cst.FunctionDef, module: Context) -> cst.FunctionDef:
    """Handed global tensors outside any block, it runs in global mode."""
    if function.name.value != "forward" or function.asynchronous:
        return function
    owner = next(
        (node for node in module.path[-2::-1] if isinstance(node, cst.ClassDef | cst.FunctionDef)), None
    )
    if not isinstance(owner, cst.ClassDef) or not _may_be_module(owner, module, set()):
        return function
    for decorator in function.decorators:
        name = dotted(decorator.decorator) or ""
        if name.rpartition(".")[2] in _NOT_PLAIN_METHODS or name == f"{module.alias}.forward":
            return function
    # Outermost, so that the other decorators see the function that they saw before.
    return function.with_changes(decorators=[cst.Decorator(module.runtime("forward")), *function.decorators])


def _may_be_module(definition: cst.ClassDef, module: Context, seen: set[cst.ClassDef]) -> bool:
    """A base from another file may be a module, and the decorator does no harm to one that is not."""
    seen.add(definition)
    for base in definition.bases:
        if base.keyword:
            continue
        for name in module.resolve(base.value):
            package = name.partition(".")[0]
            if name.startswith("torch.nn.") or (
                package != "torch" and package not in sys.stdlib_module_names
            ):
                return True
        for binding in module.bindings(base.value):
            parent = getattr(binding, "node", None)
            if (
                isinstance(parent, cst.ClassDef)
                and parent not in seen
                and _may_be_module(parent, module, seen)
            ):
                return True
    return False

"""The `forward` of an `nn.Module`."""

from __future__ import annotations

import sys

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import visits
from globalmode_rewriter.syntax import dotted

_NOT_PLAIN_METHODS = {"staticmethod", "classmethod", "property", "overload", "script_method"}


@visits("FunctionDef", when=("forward",))
def forward(function: cst.FunctionDef, module: Context) -> cst.FunctionDef:
    """Handed global tensors outside any block, it runs in global mode."""
    if function.name.value != "forward" or function.asynchronous:
        return function
    owner = next(
        (node for node in module.path[-2::-1] if isinstance(node, cst.ClassDef | cst.FunctionDef)), None
    )
    if not isinstance(owner, cst.ClassDef) or not _may_be_module(owner, module):
        return function
    for decorator in function.decorators:
        name = dotted(decorator.decorator) or ""
        if name.rpartition(".")[2] in _NOT_PLAIN_METHODS or name == f"{module.alias}.forward":
            return function
    # Outermost, so that the other decorators see the function that they saw before.
    return function.with_changes(decorators=[cst.Decorator(module.runtime("forward")), *function.decorators])


def _may_be_module(definition: cst.ClassDef, module: Context) -> bool:
    known = module.module_classes
    if definition not in known:
        known[definition] = False  # Classes may name each other as bases.
        bases = (base.value for base in definition.bases if not base.keyword)
        known[definition] = any(_may_be_module_base(base, module) for base in bases)
    return known[definition]


def _may_be_module_base(base: cst.BaseExpression, module: Context) -> bool:
    """A base from another file may be a module, and the decorator does no harm to one that is not."""
    for name in module.resolve(base):
        package = name.partition(".")[0]
        if name.startswith("torch.nn.") or (package != "torch" and package not in sys.stdlib_module_names):
            return True
    parents = (getattr(binding, "node", None) for binding in module.bindings(base))
    return any(isinstance(parent, cst.ClassDef) and _may_be_module(parent, module) for parent in parents)

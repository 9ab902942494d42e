"""Functions with a rule that are handed on instead of called."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import visits


@visits("Name", when=(), under_leader=True)
@visits("Attribute", when=(), under_leader=True)
def passed_function(node: cst.Name | cst.Attribute, module: Context) -> cst.BaseExpression:
    """`map(os.remove, paths)`, `partial(torch.save, state)`, `opener = gzip.open if zipped else open`."""
    if not _is_value(module.path):
        return node
    wrappers = module.rules.wrappers
    known = module.resolve(module.path[-1]) & wrappers.keys()
    return module.wrap_value(node, wrappers[min(known)]) if known and not _is_wrapped(module) else node


def _is_value(path: list[cst.CSTNode]) -> bool:
    node, parent = path[-1], path[-2]
    if isinstance(parent, cst.IfExp):
        return node is not parent.test and _is_value(path[:-1])
    return isinstance(parent, cst.Arg | cst.Assign | cst.DictElement) and node is parent.value


def _is_wrapped(module: Context) -> bool:
    call = module.path[-3]
    return isinstance(call, cst.Call) and any(
        name.startswith("globalmode.") for name in module.resolve(call.func)
    )

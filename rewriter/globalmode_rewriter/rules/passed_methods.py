"""Writing methods that are handed to a thread."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import visits


@visits("Attribute", when=())
def passed_method(node: cst.Attribute, module: Context) -> cst.BaseExpression:
    """`pool.submit(image.save, path)`, `Thread(target=model.save_pretrained, args=[folder])`."""
    arg, call = module.path[-2], module.path[-3]
    is_known = node.attr.value in module.rules.by_method
    if not is_known or not (isinstance(arg, cst.Arg) and isinstance(call, cst.Call)):
        return node
    if arg.keyword:
        is_handed_on = arg.keyword.value == "target" and "threading.Thread" in module.resolve(call.func)
    else:
        is_handed_on = (
            arg is call.args[0] and isinstance(call.func, cst.Attribute) and call.func.attr.value == "submit"
        )
    return module.wrap_value(node, "maybe_once") if is_handed_on else node

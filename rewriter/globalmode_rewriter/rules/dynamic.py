"""Functions that are looked up, and code that is made, while the program runs."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import ALL, rewrites
from globalmode_rewriter.syntax import argument, code_of, text_of


@rewrites(
    "builtins.getattr",
    "builtins.eval",
    "builtins.exec",
    "builtins.__import__",
    "importlib.import_module",
    under_leader=True,
)
def dynamic(call: cst.Call, module: Context) -> cst.Call:
    """What they will reach cannot be read off the source."""
    original = cst.ensure_type(module.path[-1], cst.Call)
    function = min(module.called()).rpartition(".")[2]
    first, second = argument(original, 0), argument(original, 1)
    if first is None:
        return call
    if function == "getattr":
        hides_rule = second is not None and _may_find_rule(module.resolve(first), second, module)
    elif function in ("eval", "exec"):
        hides_rule = True
    else:
        hides_rule = any(name.startswith(f"{text_of(first)}.") for name in module.rules.by_function)
    if hides_rule:
        risk = "writes files or names a device" if module.rules is ALL else "names a device"
        module.note(
            f"{function}() is a dynamic lookup, so what it reaches is not converted; if that {risk}, "
            "call it by its name, and otherwise add `# globalmode: skip`"
        )
    return call


def _may_find_rule(owners: set[str], attribute: cst.BaseExpression, module: Context) -> bool:
    by_function = module.rules.by_function
    if (text := text_of(attribute)) is not None:
        return any(f"{owner}.{text}" in by_function for owner in owners)
    if "torch.nn" in owners or any(word in code_of(attribute).lower() for word in ("dtype", "precision")):
        return False  # The usual ways to pick a layer or a dtype.
    return any(name.rpartition(".")[0] in owners for name in by_function)

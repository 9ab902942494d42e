"""Methods of `pathlib.Path` that change the disk."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites_method
from globalmode_rewriter.syntax import argument, code_of, may_write, text_of


@rewrites_method("write_text write_bytes touch mkdir rmdir unlink chmod symlink_to hardlink_to")
@rewrites_method("rename replace open")
def path_method(call: cst.Call, module: Context) -> cst.Call:
    """Forms that a path does not take belong to something else: `text.replace(a, b)`, `Image.open(name)`."""
    match cst.ensure_type(call.func, cst.Attribute).attr.value:
        case "rename" | "replace":
            target = argument(call, 0, "target")
            fits = len(call.args) == 1 and not call.args[0].star and not isinstance(target, cst.Dict | None)
        case "open":
            fits = _is_writing_mode(argument(call, 0, "mode"))
        case _:
            fits = True
    return module.wrap(call, "maybe_once") if fits else call


def _is_writing_mode(mode: cst.BaseExpression | None) -> bool:
    if (text := text_of(mode)) is not None:
        return set(text) <= set("rwaxbt+") and may_write(mode)
    if isinstance(mode, cst.IfExp):
        return _is_writing_mode(mode.body) or _is_writing_mode(mode.orelse)
    return mode is not None and "mode" in code_of(mode).lower()

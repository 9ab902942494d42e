"""Running other programs."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("subprocess", "run call check_call check_output getoutput getstatusoutput"),
    "os.system",
    passed_to="once",
)
@rewrites("subprocess.Popen", "os.popen", "webbrowser.open")
def process(call: cst.Call, module: Context) -> cst.Call:
    """The program runs once, and every rank sees its result."""
    return module.wrap(call, "once")

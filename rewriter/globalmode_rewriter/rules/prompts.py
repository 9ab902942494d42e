"""Asking the user."""

import libcst as cst

from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites


@rewrites("builtins.input", "getpass.getpass")
def prompt(call: cst.Call, module: Context) -> cst.Call:
    """One rank asks, and all get the answer."""
    return module.wrap(call, "once")

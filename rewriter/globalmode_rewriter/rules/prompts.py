"""Asking the user."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites


@rewrites("builtins.input", "getpass.getpass")
def prompt(call: cst.Call, module: Context) -> cst.Call:
    """One rank asks, and all get the answer."""
    return module.wrap(call, "once")

"""Converts PyTorch code written for one device. It needs libcst alone, and never imports torch."""

from globalmode_rewriter.engine import rewrite_source
from globalmode_rewriter.result import Note, Result, RewriteError

__all__ = ["Note", "Result", "RewriteError", "rewrite_source"]

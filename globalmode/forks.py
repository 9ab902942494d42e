"""Callbacks around `os.fork`, which Windows does not have."""

import os
from collections.abc import Callable


def register_at_fork(**callbacks: Callable[[], object]) -> None:
    """`os.register_at_fork` where processes can fork. Elsewhere there is no fork to prepare for."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**callbacks)
